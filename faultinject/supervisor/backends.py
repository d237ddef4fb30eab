"""What each backend needs of a job's environment, and what a Run has to say about it."""

import math
import os
from typing import Any, get_args

from hangsim.scenarios import Cluster, ScenarioError, Settings
from hangsim.scenarios.errors import quoted, way_out

from ..protocol.plan import BackendName

_DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
#: For ranks that hangsim starts: all on this machine, and one thread each, as under torchrun.
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def parse(word: str) -> BackendName:
    known: tuple[BackendName, ...] = get_args(BackendName)
    for backend in known:
        if backend == str(word).lower().replace("_", "-"):
            return backend
    raise ScenarioError(f"backend: {quoted(word)} is not a backend. {way_out(word, known)}")


def variables(backend: BackendName | None, cap_s: float | None = None) -> dict[str, str]:
    """Those that any job gets, unless it sets them itself."""
    found = {"CUDA_VISIBLE_DEVICES": ""} if backend == "nccl-emulated" else {}
    if cap_s is not None and cap_s < 60 and _DUMP_WAIT not in os.environ:
        # The watchdog pauses for four times this between its message and the abort.
        found[_DUMP_WAIT] = str(math.ceil(cap_s * 250))
    return found


def scenario_variables(backend: BackendName, settings: Settings, scale: float) -> dict[str, str]:
    found = {**LOCAL, **variables(backend), **settings.stack.env}
    if settings.init_barrier:
        found["TORCH_DIST_INIT_BARRIER"] = "1"
    if backend == "nccl":
        if scale != 1:
            found[_DUMP_WAIT] = str(math.ceil(settings.watchdog.pause_s * scale * 250))
        if settings.watchdog.heartbeat:
            # The same variable bounds a dump, and torch's first one takes seconds.
            heartbeat_s = max(settings.watchdog.heartbeat.value_s * scale, 5)
            found["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = str(math.ceil(heartbeat_s))
    return found


def emulation(settings: Settings, scale: float, cluster: Cluster | None = None) -> dict[str, Any]:
    """The fields of the agent's `Profile`. Without a cluster, ranks are linked by sockets."""
    facts = settings.facts
    return {
        "nccl_version": facts.nccl_version,
        "default_timeout_s": facts.nccl_timeout_s * scale,
        "error_handling": settings.watchdog.mode,
        "silent_when_unhandled": facts.silent_when_unhandled,
        "blocking_wait": not settings.watchdog.runs,
        "blocking_wait_raises": facts.blocking_wait_raises,
        "pause_s": settings.watchdog.pause_s * scale,
        "heartbeat_s": settings.watchdog.heartbeat and settings.watchdog.heartbeat.value_s * scale,
        "dump_on_timeout": settings.watchdog.signals_dump,
        "nonblocking_timeout_s": settings.nccl.nonblocking
        and settings.nccl.nonblocking.value_s * scale,
        "bootstrap_retry_s": facts.bootstrap_retry_s * scale,
        "runtime_connect": settings.nccl.runtime_connect,
        "eager_p2p_shares_communicator": facts.eager_p2p_shares_communicator,
        "shm_pool_bytes": facts.shm_pool_bytes,
        "ib_retry_s": settings.nccl.ib_retry_s and settings.nccl.ib_retry_s * scale,
        "intra_node": cluster.intra_node if cluster else "socket",
        "inter_node": cluster.inter_node if cluster else "socket",
    }


def notes(backend: BackendName | None, torch: str) -> list[str]:
    if backend != "nccl-emulated":
        return []
    return [
        f"NCCL was emulated: real processes, a real store and gloo, failing as torch {torch} does."
    ]
