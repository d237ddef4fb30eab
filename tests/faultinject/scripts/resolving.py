"""Runs a job beside a name server that knows nothing, and prints what the server was asked.

resolving.py scenario|function LAUNCHER
"""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import hangsim
from hangsim.faultinject.keeper import linux

SETTINGS = {
    "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n",
    "nsswitch.conf": "hosts: files dns  # the usual\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
}
SCENARIO = """
version: 1
name: meeting
cluster: {nodes: 1, ranks_per_node: 2}
stack: {backend: gloo, launcher: %s}
program: [{op: init}, {op: all_reduce}, {op: barrier}]
"""


def serve(server, asked):
    while True:
        question, sender = server.recvfrom(512)
        labels, rest = [], question[12:]
        while rest[0]:
            labels.append(rest[1 : 1 + rest[0]].decode())
            rest = rest[1 + rest[0] :]
        asked.add(".".join(labels))
        no_such_name = b"\x81\x83"
        server.sendto(question[:2] + no_such_name + question[4:], sender)


def train():
    import contextlib

    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier(dist.new_group([0, 1]))
    dist.destroy_process_group()
    with contextlib.suppress(socket.gaierror):
        socket.gethostbyname("weights.test.")


def main(kind, launcher):
    linux.unshare(linux.NEW_NETWORK | linux.NEW_MOUNTS)
    linux.raise_loopback()
    for name, text in SETTINGS.items():
        Path(name).write_text(text)
        linux.mount(name, f"/etc/{name}", flags=linux.BIND)
    os.environ.pop("RES_OPTIONS", None)
    server, asked = socket.socket(type=socket.SOCK_DGRAM), set()
    server.bind(("127.0.0.1", 53))
    threading.Thread(target=serve, args=(server, asked), daemon=True).start()
    if kind == "scenario":
        Path("job.yaml").write_text(SCENARIO % launcher)
        run = hangsim.run("job.yaml", time_scale=1)
    else:
        run = hangsim.inject(train, ranks=2, launcher=launcher)
    print(json.dumps({"status": run.status, "asked": sorted(asked)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
