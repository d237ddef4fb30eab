"""The reasons that advice has to tell apart: a code for each, and its words."""

from typing import Annotated, Literal

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from hangsim.scenarios import Settings
from hangsim.scenarios.pytorch.nccl import WatchdogRules
from hangsim.scenarios.pytorch.restarts import OWN_STORE

Code = Literal[
    "blocking_wait",
    "errors_unhandled",
    "building_communicator",
    "connecting_links",
    "setting_up",
    "silent_store",
    "watchdog_needs_store",
    "monitor_needs_store",
    "nobody_waits",
    "exit_barrier_expired",
    "restarted",
    "calls_differ",
    "one_call_ahead",
    "restarts_alone",
    "old_keys",
    "counts_differ",
    "old_dump_signal",
]

_WORDS: dict[Code, str] = {
    # Why no timer ends a wait.
    "blocking_wait": "BLOCKING_WAIT=1 starts no watchdog, and a plain collective never times out",
    "errors_unhandled": "the watchdog ends nothing in mode 0 ({source})",
    "building_communicator": (
        "NCCL waits without limit while it builds a communicator, before any work is queued"
    ),
    "connecting_links": "NCCL connects links at their first use, where the watchdog does not look",
    # One of the last two: from outside a real rank they look alike.
    "setting_up": "NCCL builds communicators and links where the watchdog does not look",
    "silent_store": "a store that does not answer never lets a call time out",
    "watchdog_needs_store": "the watchdog waits for the store, to signal a dump, before it aborts",
    "monitor_needs_store": "a process cannot exit while its heartbeat monitor waits for the store",
    "nobody_waits": "no other rank waits for it any more",
    # In a timeline, and as an explanation.
    "exit_barrier_expired": "had its agent leave, as exit_barrier ran out",
    "restarted": "was restarted from {origin}",
    "calls_differ": "At one sequence number, {calls}.",
    "one_call_ahead": "Look for a call that only {rank} makes, as under `if rank == {number}`.",
    # Why a restart may not bring the job back.
    "restarts_alone": (
        "With the static rendezvous a node restarts alone, and the other nodes are not told."
    ),
    "old_keys": (
        "Restarted ranks find the last attempt's addresses and NCCL ids in torchrun's store, and "
        "dial processes that are gone."
    ),
    "counts_differ": (
        "Each torchrun agent counts its own restarts, so keys that are named after that count "
        "differ from node to node."
    ),
    "old_dump_signal": (
        "A watchdog's signal to dump stays in torchrun's store, and aborts the restarted ranks "
        "one heartbeat timeout later."
    ),
}
_CURES = {
    "stack.rendezvous": "give torchrun --rdzv-backend=c10d",
    f"stack.env.{OWN_STORE}": f"set {OWN_STORE}=1",
    "stack.keys_per_attempt": "drop the PrefixStore for each attempt",
}


class Reason(str):
    """Words that know their code. JSON holds the words alone."""

    code: Code


def reason(code: Code, **fields: object) -> Reason:
    worded = Reason(_WORDS[code].format(**fields))
    worded.code = code
    return worded


def code_of(words: str | None) -> Code | None:
    """None for words that are no reason, and for those of a Run that was read back from JSON."""
    return words.code if isinstance(words, Reason) else None


def why_watchdog_ends_nothing(rules: WatchdogRules) -> Reason | None:
    if not rules.runs:
        return None if rules.raises_in_wait else reason("blocking_wait")
    if rules.ends == "nothing":
        return reason("errors_unhandled", source=rules.mode_source)
    return None


def restart_warning(settings: Settings, nodes: int) -> str | None:
    """Why torchrun's restart may fail on this stack, and then the cure. None if it is sound."""
    hazards = " ".join(map(reason, settings.restart_hazards(nodes)))
    cure = ", and ".join(_CURES[key] for key in settings.restart_cure)
    return f"{hazards} To restart safely, {cure}." if hazards else None


def _keep_code(words: object, validate: ValidatorFunctionWrapHandler) -> object:
    return words if isinstance(words, Reason) else validate(words)


Words = Annotated[str, WrapValidator(_keep_code)]
"""For a model's field that may hold a Reason, which pydantic would turn into a plain `str`."""
