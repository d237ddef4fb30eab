"""The supervisor's end of a keeper, and the fork servers that make warm ones."""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import host
from ..errors import JobLostError, UnfitJobError, UnsupportedError
from ..keeper.sweep import forget_openmp
from ..protocol.plan import FAKE_GPUS_VARIABLE, PLAN_VARIABLE

_SERVER = "from hangsim.faultinject.keeper.server import main; main(*sys.argv[1:])"
#: Variables that are read once, when Python or torch loads. A server cannot change its mind.
_READ_AT_IMPORT = (
    FAKE_GPUS_VARIABLE,
    "LD_",
    "OMP_",
    "MKL_",
    "PYTHONHASHSEED",
    "PYTHONWARNINGS",
    "TORCH_LOGS",
    "TORCH_CPP_LOG_LEVEL",
    "TORCH_SHOW_CPP_STACKTRACES",
)
_MOST_SERVERS = 3
_LONGEST_REASON = 400


def _start(env: Mapping[str, str], *preload: str) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            host.python(_SERVER, str(theirs.fileno()), *preload),
            env={name: value for name, value in env.items() if name != PLAN_VARIABLE},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # Neither Ctrl-C nor a signal to our process group may reach what cleans up after us.
            start_new_session=True,
        )
    ours.settimeout(None)
    return ours, process


class _ForkServer:
    """A process that has imported torch once, and forks a keeper for each job."""

    def __init__(self, env: Mapping[str, str], preload: tuple[str, ...]) -> None:
        # Asking CUDA itself whether there is a GPU would make it unusable after a fork.
        env = {**env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._channel, self.process = _start(env, *preload)
        try:
            greeting = self._channel.recv(1 << 16)
        except BaseException:
            self.close()
            raise
        if greeting != b"\0":
            self.close()
            module, _, reason = greeting.decode(errors="replace").partition("\n")
            failure = f"Importing {module or ', '.join(preload)} failed: " + (
                textwrap.shorten(reason, _LONGEST_REASON) or "the interpreter died"
            )
            if not host.imports_torch():
                raise UnsupportedError(failure)
            raise UnfitJobError(
                f"{failure}\nCheck the job's variables, and the modules in preload "
                "(faultinject_preload, for pytest)."
            )

    def fork_keeper(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._channel, [b"\0"], [theirs.fileno()])
        ours.settimeout(None)
        return ours

    def close(self) -> None:
        self._channel.close()
        self.process.kill()
        self.process.wait()
        forget_openmp({self.process.pid})


_servers: dict[object, _ForkServer] = {}
_lock = threading.Lock()


def _warm_keeper(env: Mapping[str, str], preload: tuple[str, ...]) -> socket.socket:
    key = (preload, frozenset(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT)))
    with _lock:
        server = _servers.pop(key, None)
        if server is None or server.process.poll() is not None:
            server = _ForkServer(env, preload)
        _servers[key] = server
        if len(_servers) > _MOST_SERVERS:
            _servers.pop(next(iter(_servers))).close()
        return server.fork_keeper()


@atexit.register
def close_servers() -> None:
    with _lock:
        while _servers:
            _servers.popitem()[1].close()


class KeeperClient:
    """A job's keeper. Closing it ends the job, and returns once nothing of the job is left."""

    def __init__(self, env: Mapping[str, str], preload: tuple[str, ...]) -> None:
        self._process = None
        if preload:
            self._socket = _warm_keeper(env, preload)
        else:
            self._socket, self._process = _start(env)
        self._replies = self._socket.makefile()

    def begin(self, plan: Path, stdout: int, stderr: int) -> None:
        socket.send_fds(self._socket, [os.fsencode(plan)], [stdout, stderr])
        self._reply()

    def ask(self, do: str, **fields: Any) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(json.dumps({"do": do, **fields}).encode() + b"\n")
        return self._reply()

    def close(self) -> None:
        with self._socket, self._replies, contextlib.suppress(OSError):
            self._socket.sendall(b'{"do": "stop"}\n')
            self._socket.shutdown(socket.SHUT_WR)
            self._replies.read()
        if self._process:
            self._process.wait()

    def _reply(self) -> dict[str, Any]:
        line = ""
        with contextlib.suppress(ConnectionError):
            line = self._replies.readline()
        if not line:
            raise JobLostError("The job cannot be run: its keeper process has died.")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise UnsupportedError(f"The job cannot be run: {reply['error']}.")
        return reply
