"""Where the sockets of a job listen."""

import contextlib
import ipaddress
import os
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faultinject import host
from hangsim.faults import SlowLink

OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def listeners(processes):
    """The process, the address and the port of each."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            found |= {(process.pid, *s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
    return found


def beyond_loopback(found):
    addresses = {address.removeprefix("::ffff:") for _, address, _ in found}
    return {each for each in addresses if not ipaddress.ip_address(each).is_loopback}


@contextlib.contextmanager
def watched():
    """Gathers the listeners of this process's descendants, for as long as it lasts."""
    found, is_over = set(), threading.Event()

    def watch():
        while not is_over.wait(0.05):
            descendants = psutil.Process().children(recursive=True)
            found.update(listeners(descendants))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield found
    finally:
        is_over.set()
        watcher.join()


@pytest.mark.parametrize(
    "stack",
    [
        {"launcher": "none"},
        {"launcher": "slurm", "backend": "nccl"},
        {"launcher": "deepspeed"},
        {"launcher": "torchrun", "rendezvous": "static"},
        {"launcher": "torchrun", "rendezvous": "c10d"},
        {"launcher": "torchrun", "rendezvous": "c10d", "env": OWN_STORE},
    ],
    ids=str,
)
def test_scenario_listens_only_on_loopback(stack):
    scenario = {
        "cluster": {"nodes": 2, "ranks_per_node": 1},
        "stack": {"backend": "gloo", **stack},
        "program": [{"op": "init"}, {"op": "barrier"}, {"op": "work", "takes": "1s"}],
    }
    backend = "nccl-emulated" if "backend" in stack else "gloo"

    with watched() as found:
        run = hangsim.run(hangsim.load(scenario), backend=backend, time_scale=1)

    run.expect(status="completed")
    assert found
    assert beyond_loopback(found) == set()


def listeners_of_rank_and_launcher():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    found = listeners([psutil.Process(), psutil.Process().parent()])
    dist.barrier()
    dist.destroy_process_group()
    return found, int(os.environ["MASTER_PORT"])


@pytest.mark.parametrize(
    ("launcher", "env"), [("none", {}), ("torchrun", {}), ("torchrun", OWN_STORE)]
)
def test_function_has_its_store_on_loopback(faultinject, launcher, env):
    run = faultinject.run(listeners_of_rank_and_launcher, launcher=launcher, env=env)

    run.expect(status="completed")
    found, store_port = run.results[0]
    assert {address for _, address, port in found if port == store_port} == {"127.0.0.1"}
    assert beyond_loopback(found) == set()


def test_stores_still_share_a_port_or_refuse_to(faultinject):
    def job():
        first = dist.TCPStore("localhost", 0, None, True, multi_tenant=True)
        dist.TCPStore("localhost", first.port, is_master=True, multi_tenant=True).set("key", "1")
        with pytest.raises(RuntimeError, match=r"(?i)address already in use"):
            dist.TCPStore("localhost", first.port, is_master=True)
        return first.get("key"), beyond_loopback(listeners([psutil.Process()]))

    assert faultinject.run(job, ranks=1).results == [(b"1", set())]


def test_private_network_has_nothing_but_loopback_to_listen_on(faultinject):
    if not (ability := host.private_network()):
        pytest.skip(ability.obstacle)

    def job():
        dist.init_process_group("gloo")
        return [name for name, state in psutil.net_if_stats().items() if state.isup]

    assert faultinject.run(job, ranks=1, faults=[SlowLink(bandwidth="1GB/s")]).results == [["lo"]]


def test_command_that_starts_its_own_ranks_keeps_torchs_store_as_it_is():
    code = "import torch.distributed as d; exit(hasattr(d.TCPStore.__init__, '__wrapped__'))"

    assert hangsim.inject([sys.executable, "-c", code]).status == "completed"
    assert hangsim.inject([sys.executable, "-c", code], ranks=1).status == "failed"
