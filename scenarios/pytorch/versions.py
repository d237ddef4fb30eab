"""What differs between torch releases (and the NCCL that each bundles): one table of data."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from ..errors import quoted

OLDEST = "2.0"
NEWEST = "2.14"


@dataclass(frozen=True)
class Facts:
    """How one torch release behaves."""

    nccl_version: str
    nccl_timeout_s: float
    gloo_timeout_s: float
    variable_prefix: str
    """Of the variables that configure the NCCL backend."""
    error_handling: int
    """The watchdog's mode when no variable sets it."""
    watchdog_poll_s: float
    silent_when_unhandled: bool
    """Whether mode 0 also keeps the watchdog from logging a timeout."""
    prints_stack: bool
    """Whether the watchdog logs where a failed call was made, if the Flight Recorder has that."""
    pause: Literal["second", "none", "heartbeat_if_dumping", "until_dumped", "fixed"]
    """What the watchdog waits for between logging a failure and ending the process."""
    blocking_wait_raises: bool
    heartbeat_s: float | None
    monitoring: bool
    idle_monitor_runs: bool
    """Whether a monitor that is switched off still logs and dumps, and only spares the process."""
    dump_on_timeout: bool | None
    """None where the release has no Flight Recorder."""
    eager_init: bool
    eager_p2p_shares_communicator: bool
    nonblocking_timeout_s: float | None
    runtime_connect: bool
    """Whether NCCL connects an algorithm's links at their first use."""
    algorithm_falls_back: bool
    """Whether a call that NCCL_ALGO leaves no algorithm takes the ring, or fails."""
    shm_pool_bytes: int
    """What each rank takes from /dev/shm for each communicator."""
    ib_timeout: int
    bootstrap_retry_s: float
    """For how long NCCL dials a peer that refuses."""
    refusal_result: Literal["remote_error", "system_error"]
    """What it then returns. Some releases retry on the refused socket, which Linux aborts."""
    init_barrier: bool
    undefined_backend_has_gloo: bool
    """Whether init with no backend makes gloo's too, beside NCCL's."""
    monitored_barrier_on_any_cpu_backend: bool
    """Whether a group only needs gloo among its backends, or must have been given just "gloo"."""
    set_timeout_function: str | None
    """What changes the timeout of a group that exists, after `dist.`."""
    gloo_timeout_can_change: bool
    store_host_gives_up: bool
    """Whether the store's host raises when clients are missing, or goes on without them."""
    store_connect_retries: bool
    agent_hosts_c10d_store: bool
    attempts_have_own_keys: bool
    """Whether a restarted job is kept from the keys that its last attempt left in the store."""
    monitor_interval_s: float
    exit_barrier_after_failure: bool


class Row(NamedTuple):
    """A fact's value from one release on, and how it is known."""

    fact: str
    since: str
    value: Any
    evidence: Literal["measured", "source", "assumed"]


TABLE = (
    Row("nccl_version", "2.0", "2.14.3", "source"),
    Row("nccl_version", "2.1", "2.18.1", "source"),
    Row("nccl_version", "2.2", "2.19.3", "source"),
    Row("nccl_version", "2.3", "2.20.5", "source"),
    Row("nccl_version", "2.5", "2.21.5", "source"),
    Row("nccl_version", "2.7", "2.26.2", "source"),
    Row("nccl_version", "2.8", "2.27.3", "source"),
    Row("nccl_version", "2.9", "2.27.5", "source"),
    Row("nccl_version", "2.11", "2.28.9", "measured"),
    Row("nccl_version", "2.12", "2.29.7", "source"),
    Row("nccl_version", "2.14", "2.30.7", "source"),
    Row("nccl_timeout_s", "2.0", 1800.0, "source"),
    Row("nccl_timeout_s", "2.2", 600.0, "source"),
    Row("gloo_timeout_s", "2.0", 1800.0, "source"),
    Row("variable_prefix", "2.0", "NCCL_", "source"),
    Row("variable_prefix", "2.2", "TORCH_NCCL_", "source"),
    Row("error_handling", "2.0", 0, "source"),
    Row("error_handling", "2.1", 1, "source"),
    Row("error_handling", "2.2", 3, "source"),
    Row("watchdog_poll_s", "2.0", 10.0, "source"),
    Row("watchdog_poll_s", "2.1", 1.0, "assumed"),
    Row("watchdog_poll_s", "2.2", 1.0, "source"),
    Row("watchdog_poll_s", "2.3", 0.1, "assumed"),
    Row("watchdog_poll_s", "2.4", 0.1, "source"),
    Row("silent_when_unhandled", "2.0", True, "source"),
    Row("silent_when_unhandled", "2.1", False, "source"),
    Row("prints_stack", "2.0", False, "assumed"),
    Row("prints_stack", "2.6", True, "assumed"),
    Row("prints_stack", "2.11", True, "measured"),
    Row("pause", "2.0", "second", "source"),
    Row("pause", "2.1", "none", "source"),
    Row("pause", "2.3", "heartbeat_if_dumping", "assumed"),
    Row("pause", "2.4", "heartbeat_if_dumping", "source"),
    Row("pause", "2.7", "until_dumped", "source"),
    Row("pause", "2.8", "fixed", "assumed"),
    Row("pause", "2.11", "fixed", "measured"),
    Row("blocking_wait_raises", "2.0", True, "source"),
    Row("blocking_wait_raises", "2.8", False, "assumed"),
    Row("blocking_wait_raises", "2.11", False, "measured"),
    Row("heartbeat_s", "2.0", None, "source"),
    Row("heartbeat_s", "2.2", 120.0, "source"),
    Row("heartbeat_s", "2.3", 600.0, "assumed"),
    Row("heartbeat_s", "2.4", 600.0, "source"),
    Row("heartbeat_s", "2.5", 480.0, "source"),
    Row("monitoring", "2.0", False, "source"),
    Row("monitoring", "2.3", True, "assumed"),
    Row("monitoring", "2.4", True, "source"),
    Row("idle_monitor_runs", "2.0", False, "source"),
    Row("idle_monitor_runs", "2.5", True, "assumed"),
    Row("idle_monitor_runs", "2.11", True, "measured"),
    Row("dump_on_timeout", "2.0", None, "source"),
    Row("dump_on_timeout", "2.2", False, "source"),
    Row("dump_on_timeout", "2.7", True, "source"),
    Row("dump_on_timeout", "2.11", True, "measured"),
    Row("eager_init", "2.0", False, "source"),
    Row("eager_init", "2.3", True, "source"),
    Row("eager_p2p_shares_communicator", "2.0", False, "source"),
    Row("eager_p2p_shares_communicator", "2.9", True, "source"),
    Row("nonblocking_timeout_s", "2.0", None, "source"),
    Row("nonblocking_timeout_s", "2.6", 1800.0, "assumed"),
    Row("nonblocking_timeout_s", "2.7", 1800.0, "source"),
    Row("runtime_connect", "2.0", False, "source"),
    Row("runtime_connect", "2.7", True, "source"),
    Row("runtime_connect", "2.11", True, "measured"),
    Row("algorithm_falls_back", "2.0", True, "source"),
    Row("algorithm_falls_back", "2.7", False, "source"),
    Row("algorithm_falls_back", "2.11", False, "measured"),
    Row("shm_pool_bytes", "2.0", 5_767_520, "assumed"),
    Row("shm_pool_bytes", "2.3", 5_767_520, "source"),
    Row("shm_pool_bytes", "2.7", 33_030_528, "source"),
    Row("shm_pool_bytes", "2.11", 34_210_176, "measured"),
    Row("ib_timeout", "2.0", 18, "source"),
    Row("ib_timeout", "2.7", 20, "source"),
    Row("bootstrap_retry_s", "2.0", 20.0, "source"),
    Row("bootstrap_retry_s", "2.1", 0.0, "source"),
    Row("bootstrap_retry_s", "2.7", 60.0, "source"),
    Row("bootstrap_retry_s", "2.11", 60.0, "measured"),
    Row("refusal_result", "2.0", "remote_error", "source"),
    Row("refusal_result", "2.1", "system_error", "source"),
    Row("refusal_result", "2.7", "remote_error", "source"),
    Row("init_barrier", "2.0", True, "source"),
    Row("init_barrier", "2.1", False, "source"),
    Row("undefined_backend_has_gloo", "2.0", True, "source"),
    Row("undefined_backend_has_gloo", "2.6", False, "assumed"),
    Row("undefined_backend_has_gloo", "2.13", False, "source"),
    Row("monitored_barrier_on_any_cpu_backend", "2.0", False, "source"),
    Row("monitored_barrier_on_any_cpu_backend", "2.14", True, "source"),
    Row("set_timeout_function", "2.0", None, "source"),
    Row("set_timeout_function", "2.3", "distributed_c10d._set_pg_timeout", "assumed"),
    Row("set_timeout_function", "2.13", "distributed_c10d._set_pg_timeout", "source"),
    Row("set_timeout_function", "2.14", "set_timeout", "source"),
    Row("gloo_timeout_can_change", "2.0", False, "source"),
    Row("gloo_timeout_can_change", "2.9", True, "source"),
    Row("store_host_gives_up", "2.0", False, "source"),
    Row("store_host_gives_up", "2.2", True, "source"),
    Row("store_connect_retries", "2.0", False, "source"),
    Row("store_connect_retries", "2.5", True, "source"),
    Row("store_connect_retries", "2.13", True, "measured"),
    Row("agent_hosts_c10d_store", "2.0", False, "source"),
    Row("agent_hosts_c10d_store", "2.5", True, "source"),
    Row("attempts_have_own_keys", "2.0", True, "source"),
    Row("attempts_have_own_keys", "2.6", False, "source"),
    Row("attempts_have_own_keys", "2.13", False, "measured"),
    Row("monitor_interval_s", "2.0", 5.0, "source"),
    Row("monitor_interval_s", "2.4", 0.1, "source"),
    Row("exit_barrier_after_failure", "2.0", True, "source"),
    Row("exit_barrier_after_failure", "2.1", False, "source"),
)


def release(version: str) -> tuple[int, int]:
    """(2, 2) for `2.2`, `2.2.1+cu121` or `v2.2`, whether or not the table knows it."""
    match = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(?:[.+a-z][\w.+-]*)?", version.strip())
    if not match:
        raise ValueError(f'{quoted(version)} is not a torch version. Try "2.2" or "{NEWEST}".')
    return int(match[1]), int(match[2])


def parse_version(version: str) -> tuple[int, int]:
    """The release, which must be one that the table knows."""
    if not release(OLDEST) <= release(version) <= release(NEWEST):
        raise ValueError(f"torch {version} is not known. Use a version from {OLDEST} to {NEWEST}.")
    return release(version)


@cache
def facts(version: str) -> Facts:
    return Facts(**{row.fact: row.value for row in TABLE if release(row.since) <= release(version)})
