"""What each backend needs of a job's environment, and what a Run has to say about it."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from hangsim.diagnosis.logfolder import DUMP_PREFIX
from hangsim.scenarios import Cluster, ScenarioError, Settings, Timeout
from hangsim.scenarios.errors import Mistake, quoted, way_out
from hangsim.scenarios.pytorch import trees
from hangsim.scenarios.pytorch.algorithms import MOST_TUNED_HOSTS, SOCKET_TUNING
from hangsim.scenarios.pytorch.backends import backend_rules
from hangsim.scenarios.pytorch.nccl import (
    DUMP_FILES,
    DUMP_WAIT,
    DUMP_WAITS_IN_A_PAUSE,
    HEARTBEAT,
    NcclRules,
    nccl_rules,
    times_kernels,
    trace_entries,
)
from hangsim.scenarios.pytorch.restarts import HEAD_START_S, OWN_STORE
from hangsim.scenarios.pytorch.variables import Variables
from hangsim.scenarios.pytorch.versions import facts
from hangsim.scenarios.scenario import Backend

from ..protocol.plan import BackendName
from ..protocol.profile import (
    AlgorithmProfile,
    BackendProfile,
    Profile,
    RecorderProfile,
    WatchdogProfile,
    backend_key,
    nccl_variables,
)

#: For ranks that hangsim starts: all on this machine, and one thread each, as under torchrun.
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
#: How far apart ranks may be that come to a point together. It follows the time scale only between
#: what a busy machine needs, and how long a process takes to exit.
_SKEW_S, _LEAST_SKEW_S, _MOST_SKEW_S = 1.5, 0.2, 0.5
#: Restarted ranks load the emulation as they come, so they are further apart than that.
LEAST_HEAD_START_S = 1.0
_MOST_HOSTS_IN_A_TREE = 16


def parse(word: str) -> BackendName:
    known: tuple[BackendName, ...] = get_args(BackendName)
    for backend in known:
        if backend == str(word).lower().replace("_", "-"):
            return backend
    raise ScenarioError(f"backend: {quoted(word)} is not a backend. {way_out(word, known)}")


def variables(backend: BackendName | None, cap_s: float | None = None) -> dict[str, str]:
    """Those that any job gets, unless it sets them itself."""
    found = {"CUDA_VISIBLE_DEVICES": ""} if backend == "nccl-emulated" else {}
    if cap_s is not None and cap_s < 60 and DUMP_WAIT not in os.environ:
        found[DUMP_WAIT] = _dump_wait(cap_s)
    return found


def capped_pause_s(torch: str, cap_s: float | None, given: Mapping[str, str]) -> float | None:
    """The watchdog's own pause, if `variables` has cut it. `given` are the job's variables."""
    if DUMP_WAIT in given or DUMP_WAIT not in variables(None, cap_s):
        return None
    return script_profile(torch, {**os.environ, **given}).watchdog.pause_s


def scenario_variables(backend: BackendName, settings: Settings, scale: float) -> dict[str, str]:
    found = {**LOCAL, **variables(backend), **settings.stack.env}
    if settings.init_barrier:
        found["TORCH_DIST_INIT_BARRIER"] = "1"
    if settings.launcher.has_agents and not settings.agent_hosts_store:
        found[OWN_STORE] = "1"  # The installed torchrun may be newer than the one imitated.
    if backend == "nccl":
        # A scenario's dumps go to its temporary folder, not over those of a real job.
        if found.keys().isdisjoint(DUMP_FILES):
            found |= dict.fromkeys(DUMP_FILES, "trace_rank_")
        if scale != 1:
            found[DUMP_WAIT] = _dump_wait(settings.watchdog.pause_s * scale)
        if settings.watchdog.heartbeat:
            # The same variable bounds a dump, and torch's first one takes seconds.
            heartbeat_s = max(settings.watchdog.heartbeat.value_s * scale, 5)
            found[HEARTBEAT] = str(math.ceil(heartbeat_s))
    if rejected := settings.rejected_variable:
        found[rejected] = settings.stack.env[rejected]
    return found


def scenario_profile(settings: Settings, scale: float, cluster: Cluster) -> Profile:
    """How NCCL is emulated for a scenario."""
    profile = _profile(settings.stack.torch, settings.nccl, settings.stack.env, scale)
    return replace(profile, intra_node=cluster.intra_node, inter_node=cluster.inter_node)


def script_profile(torch: str, env: Mapping[str, str]) -> Profile:
    """How NCCL is emulated for a script with these variables."""
    variables = nccl_variables(env)
    readable = dict(variables)
    while True:
        try:
            given = Variables(readable)
            is_timed = times_kernels(torch, given)
            rules = nccl_rules(torch, given)
            entries = trace_entries(torch, given)
        except Mistake as mistake:
            # The variables are the job's own. One that cannot be read is no reason to refuse it.
            del readable[str(mistake.path[-1])]
        else:
            prefix = next((env[name] for name in DUMP_FILES if env.get(name)), None)
            return replace(
                _profile(torch, rules, variables, 1.0),
                recorder=RecorderProfile(entries, prefix, DUMP_PREFIX, is_timed),
                variables=variables,
            )


def _profile(torch: str, rules: NcclRules, env: Mapping[str, str], scale: float) -> Profile:
    """For ranks that are linked by sockets."""

    def real_s(timeout: Timeout | None) -> float | None:
        return None if timeout is None else timeout.value_s * scale

    known, watchdog = facts(torch), rules.watchdog
    return Profile(
        nccl_version=known.nccl_version,
        backends={
            backend_key(name, is_eager=is_eager): _backend_profile(name, torch, is_eager, scale)
            for name in get_args(Backend)
            for is_eager in (False, True)
        },
        watchdog=WatchdogProfile(
            runs=watchdog.runs,
            raises_in_wait=watchdog.raises_in_wait,
            logs=watchdog.logs,
            needs_gil=watchdog.needs_gil,
            signals_dump=watchdog.signals_dump,
            pause_s=watchdog.pause_s * scale,
            aborts_communicators=watchdog.aborts_communicators,
            ends=watchdog.ends,
            heartbeat_s=real_s(watchdog.heartbeat),
            monitor_aborts=watchdog.monitor_aborts,
            dump_s=watchdog.dump_s * scale,
            dump_poll_s=watchdog.dump_poll_s * scale,
        ),
        algorithms=AlgorithmProfile(
            asked=env.get("NCCL_ALGO", ""),
            forced=rules.forced_algorithms,
            over_sockets=list(SOCKET_TUNING),
            most_tuned_hosts=MOST_TUNED_HOSTS,
            trees=[trees.neighbours(hosts) for hosts in range(_MOST_HOSTS_IN_A_TREE + 1)],
        ),
        recorder=RecorderProfile(0, None, DUMP_PREFIX),
        rejected_variable=rules.rejected_variable,
        nonblocking_timeout_s=real_s(rules.nonblocking),
        bootstrap_retry_s=known.bootstrap_retry_s * scale,
        refusal_result=known.refusal_result,
        head_start_s=max(HEAD_START_S * scale, LEAST_HEAD_START_S),
        skew_s=min(max(_SKEW_S * scale, _LEAST_SKEW_S), _MOST_SKEW_S),
        runtime_connect=rules.runtime_connect,
        eager_p2p_shares_communicator=known.eager_p2p_shares_communicator,
        shm_pool_bytes=known.shm_pool_bytes,
        ib_retry_s=rules.ib_retry_s and rules.ib_retry_s * scale,
        intra_node="socket",
        inter_node="socket",
    )


def _backend_profile(name: str, torch: str, is_eager: bool, scale: float) -> BackendProfile:
    rules = backend_rules(name, torch, is_eager=is_eager)
    return BackendProfile(
        default_timeout_s=rules.default_timeout_s * scale,
        gloo_beside_nccl=rules.gloo_beside_nccl,
        barrier_on_gloo=rules.barrier_on_gloo,
        has_monitored_barrier=rules.has_monitored_barrier,
    )


def _dump_wait(pause_s: float) -> str:
    """The milliseconds that make the watchdog pause so long between its message and the abort."""
    return str(math.ceil(pause_s * (1000 / DUMP_WAITS_IN_A_PAUSE)))


def notes(backend: BackendName | None, torch: str) -> list[str]:
    if backend != "nccl-emulated":
        return []
    return [
        f"NCCL was emulated: real processes, a real store and gloo, failing as torch {torch} does."
    ]
