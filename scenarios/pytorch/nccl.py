"""What ProcessGroupNCCL makes of its release and its variables."""

from dataclasses import dataclass
from typing import Literal

from .algorithms import forced_algorithms
from .timeouts import Timeout
from .variables import Variables
from .versions import Facts, facts

DEBUG = "TORCH_DISTRIBUTED_DEBUG"
DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
DUMP_WAITS_IN_A_PAUSE = 4
HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
#: Each names the start of the path of a Flight Recorder dump. The first that is set counts.
DUMP_FILES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")

Ends = Literal["nothing", "communicator", "process"]

_ENDS_BY_MODE: tuple[Ends, ...] = ("nothing", "process", "communicator", "process")
_BLOCKING_POLL_S = 0.01
_TRACE_ENTRIES = 2000


@dataclass(frozen=True)
class WatchdogRules:
    """What happens to a rank whose collective times out or fails, in the order that it happens.

    The engines act on these fields, and know nothing of modes and variables.
    """

    mode: int
    """The value of ASYNC_ERROR_HANDLING in force. It is for messages: `ends` says what it does."""
    mode_source: str
    runs: bool
    """Whether there is a watchdog thread at all. BLOCKING_WAIT leaves it out."""
    raises_in_wait: bool
    """Without that thread: whether a plain collective or a barrier raises when its time is up.

    `work.wait()` always does, and so do send and recv, which call it. It looks only while it waits.
    """
    poll_s: float
    logs: bool
    """Whether the thread reacts to a failure. If not, nothing below happens."""
    needs_gil: bool
    """Whether it then prints the call's stack. It stays there for as long as the GIL is held."""
    signals_dump: bool
    """Whether it then tells every rank's monitor, through the store, to dump.

    The monitors ask the store for that signal all the time. So a store that does not answer holds
    up the monitor, with it this step of the watchdog, and the exit of the process.
    """
    pause_s: float
    """Between its logging a failure and its ending anything."""
    aborts_communicators: bool
    """Whether it then releases the kernels, so that a blocked host runs on with wrong values."""
    ends: Ends
    heartbeat: Timeout | None
    """The period of the monitor, a thread that watches the watchdog. None where none runs.

    It sees that the watchdog is stuck at its second look, and so after one to two periods. One
    period after that, or after a signal to dump, it aborts the process. A script that ends in that
    period is not aborted, but its process is there until the period is over.
    """
    monitor_aborts: bool
    """If not, the monitor only says that it would have."""
    dump_s: float
    """How long a monitor takes to dump. A script that ends sooner is not held up."""
    dump_poll_s: float = 1.0
    """How often the monitor looks for that signal."""

    @property
    def timeout_is_fatal(self) -> bool:
        """Even in mode 0 the monitor ends a process, once a timeout has made it dump."""
        if not self.runs:
            return self.raises_in_wait
        return self.ends != "nothing" or (self.signals_dump and self.monitor_aborts)


@dataclass(frozen=True)
class NcclRules:
    """How a rank's NCCL backend behaves."""

    watchdog: WatchdogRules
    nonblocking: Timeout | None
    """The limit on building a communicator, which only non-blocking ones have."""
    runtime_connect: bool
    """Whether an algorithm's links are connected at their first use."""
    forced_algorithms: dict[str, str | None]
    """By op, for those that NCCL_ALGO leaves no choice. With None, the call fails."""
    ib_retry_s: float | None
    """How long InfiniBand retries a transmission; None is for ever."""
    rejected_variable: str | None
    """One on whose value ProcessGroupNCCL raises as it is made."""


def nccl_rules(
    torch: str,
    variables: Variables,
    *,
    heartbeat: Timeout | None = None,
    under_torchrun: bool = False,
) -> NcclRules:
    """`heartbeat` is one that a scenario gives. `under_torchrun` adds what torchrun would set."""
    known = facts(torch)
    watchdog = _watchdog(torch, variables, heartbeat, under_torchrun)
    nonblocking = _nonblocking(torch, variables)
    runtime_connect = known.runtime_connect and variables.nccl_number("NCCL_RUNTIME_CONNECT", 1)
    exponent = variables.nccl_number("NCCL_IB_TIMEOUT", known.ib_timeout)
    retries = variables.nccl_number("NCCL_IB_RETRY_CNT", 7, most=7)
    return NcclRules(
        watchdog=watchdog,
        nonblocking=nonblocking,
        runtime_connect=bool(runtime_connect),
        forced_algorithms=forced_algorithms(
            variables.text("NCCL_ALGO"), falls_back=known.algorithm_falls_back
        ),
        ib_retry_s=4.096e-6 * 2**exponent * retries if 0 < exponent < 32 else None,
        rejected_variable=next(iter(variables.rejected), None),
    )


def trace_entries(torch: str, variables: Variables) -> int:
    """How many calls the Flight Recorder keeps. It is on by default where dumps are."""
    default = _TRACE_ENTRIES if facts(torch).dump_on_timeout else 0
    older = variables.number("TORCH_NCCL_TRACE_BUFFER_SIZE", default)
    return variables.number("TORCH_FR_BUFFER_SIZE", older)


def _watchdog(
    torch: str, variables: Variables, heartbeat: Timeout | None, under_torchrun: bool
) -> WatchdogRules:
    known = facts(torch)
    blocking_wait = variables.flag(
        f"{known.variable_prefix}BLOCKING_WAIT", variables.flag("NCCL_BLOCKING_WAIT", False)
    )
    mode, mode_source = _mode(torch, variables, under_torchrun)
    debugging = _desync_debug(known, variables)
    if mode == 0 and debugging and not blocking_wait:
        mode, mode_source = 3, f"{debugging} turns mode 0 into 3"
    monitoring = known.heartbeat_s is not None and variables.flag(
        "TORCH_NCCL_ENABLE_MONITORING", known.monitoring or bool(heartbeat)
    )
    monitor_runs = monitoring or known.idle_monitor_runs
    heartbeat = _heartbeat(torch, variables, heartbeat) if monitor_runs else None
    dumps = known.dump_on_timeout is not None and variables.flag(
        "TORCH_NCCL_DUMP_ON_TIMEOUT", known.dump_on_timeout
    )
    pause_s = _pause_s(known, variables, dumps, heartbeat)
    return WatchdogRules(
        mode=mode,
        mode_source=mode_source,
        runs=not blocking_wait,
        raises_in_wait=blocking_wait and known.blocking_wait_raises,
        poll_s=_BLOCKING_POLL_S if blocking_wait else known.watchdog_poll_s,
        logs=not (mode == 0 and known.silent_when_unhandled),
        needs_gil=known.prints_stack and trace_entries(torch, variables) > 0,
        signals_dump=dumps and heartbeat is not None,
        pause_s=pause_s,
        aborts_communicators=mode in (1, 2),
        ends=_ENDS_BY_MODE[mode],
        heartbeat=heartbeat,
        monitor_aborts=monitoring,
        dump_s=pause_s / DUMP_WAITS_IN_A_PAUSE if known.pause == "fixed" else 1.0,
    )


def times_kernels(torch: str, variables: Variables) -> bool:
    """Whether a dump says when each kernel began, and not only that it was queued."""
    is_asked = variables.flag("TORCH_NCCL_ENABLE_TIMING", False)
    return is_asked or _desync_debug(facts(torch), variables) is not None


def _desync_debug(known: Facts, variables: Variables) -> str | None:
    """The assignment that asks for a report of which ranks are out of step, if one does."""
    for name in (f"{known.variable_prefix}DESYNC_DEBUG", "NCCL_DESYNC_DEBUG"):
        if variables.flag(name, False):
            return variables.assignment(name)
    return variables.assignment(DEBUG) if debugs_in_detail(variables) else None


def debugs_in_detail(variables: Variables) -> bool:
    return variables.text(DEBUG).upper() == "DETAIL"


def _mode(torch: str, variables: Variables, under_torchrun: bool) -> tuple[int, str]:
    known = facts(torch)
    name = f"{known.variable_prefix}ASYNC_ERROR_HANDLING"
    if name not in variables and under_torchrun:
        return 1, f"torchrun sets {name}=1"
    for candidate in (name, "NCCL_ASYNC_ERROR_HANDLING"):
        if candidate in variables:
            return variables.number(candidate, 0, most=3), variables.assignment(candidate)
    return known.error_handling, f"torch {torch}'s default"


def _heartbeat(torch: str, variables: Variables, given: Timeout | None) -> Timeout | None:
    known = facts(torch)
    assert known.heartbeat_s is not None
    default = Timeout("heartbeat", known.heartbeat_s, f"torch {torch}'s default")
    return given or _timeout(variables, "heartbeat", HEARTBEAT) or default


def _pause_s(known: Facts, variables: Variables, dumps: bool, heartbeat: Timeout | None) -> float:
    match known.pause:
        case "second":
            return 1.0
        case "heartbeat_if_dumping" if dumps and heartbeat:
            return heartbeat.value_s
        case "until_dumped" if dumps:
            return min(1.0, variables.number(DUMP_WAIT, 60_000) / 1000)
        case "fixed":
            return DUMP_WAITS_IN_A_PAUSE * variables.number(DUMP_WAIT, 15_000) / 1000
    return 0.0


def _nonblocking(torch: str, variables: Variables) -> Timeout | None:
    if not variables.is_one("TORCH_NCCL_USE_COMM_NONBLOCKING"):
        return None
    given = _timeout(variables, "nonblocking", "TORCH_NCCL_NONBLOCKING_TIMEOUT")
    default_s = facts(torch).nonblocking_timeout_s
    if given or default_s is None:
        return given
    return Timeout("nonblocking", default_s, f"torch {torch}'s default")


def _timeout(variables: Variables, timeout: str, name: str) -> Timeout | None:
    seconds = variables.number(name, 0)
    return Timeout(timeout, float(seconds), name) if seconds else None
