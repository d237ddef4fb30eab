"""Which of a job's errors came first, in causal order, and which are only echoes of it.

The rule is one, but what can be seen of a job differs, so each observer has an `ErrorOrder`:
`SIMULATED`, `SUPERVISED` or `LOGGED`. An engine describes each error as an `ErrorStamp`, and asks
its order for the `first`. Whose call is the odd one in a mismatch is settled in `vote`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hangsim.scenarios import Symptom

TIMEOUTS: tuple[Symptom, ...] = ("rendezvous_timeout", "store_timeout", "collective_timeout")
WAITING: tuple[Symptom, ...] = ("network_error", *TIMEOUTS, "peer_lost", "store_lost")
"""What happens to a rank because of others. Where nothing shows the order, it is this one."""
_BROKEN_CONNECTIONS: tuple[Symptom, ...] = ("peer_lost", "store_lost", "network_error")
_NOT_WAITING: tuple[Symptom, ...] = (
    "shm_exhausted",
    "oom",
    "cuda_error",
    "mismatch",
    "setup_error",
    "user_error",
    "killed",
    "heartbeat_timeout",
)


class ErrorStamp(NamedTuple):
    """What the order needs to know of one error."""

    at: float
    """In seconds. `SIMULATED` only compares times, so its ticks will do."""
    symptom: Symptom | None
    rank: int | None
    """The lowest rank that had it. None if it is the scheduler's."""
    is_own: bool = False
    """Whether the engine knows that the rank failed by itself, whatever the symptom."""
    is_hearsay: bool = False
    """Whether a launcher said it of the rank, after the fact."""
    is_watchdogs: bool = False
    """Whether it is a timeout that NCCL's watchdog logged."""


@dataclass(frozen=True)
class ErrorOrder:
    """How one kind of observer tells a failure from the errors that it causes in other ranks."""

    own: tuple[Symptom, ...]
    """What a rank can only bring on itself. Where nothing shows the order, it is this one."""
    echoes: tuple[Symptom, ...]
    """What a rank sees of another's failure, and may report before the other does."""
    slack_s: float
    """How much later than its echoes a cause may be stamped."""
    resolution_s: float = 0.0
    """Stamps that are no further apart than this do not show which error came first."""

    def may_echo(self, symptom: Symptom | None, at: float = 0.0, cause_at: float = 0.0) -> bool:
        """Whether an error may be the effect of one that is stamped later, at `cause_at`."""
        return symptom in self.echoes and cause_at <= at + self.slack_s

    def is_later(self, elapsed_s: float) -> bool:
        """Whether an error that is stamped so long after another did come after it."""
        return elapsed_s > self.resolution_s

    def first(self, errors: Sequence[ErrorStamp]) -> int:
        """The index of the first of one or more errors, given in the order they were noticed.

        It is the earliest, unless that is an echo and a possible cause follows within the slack.
        Of errors that are alike and equally early, the lowest rank's stands for all. An engine that
        learns of errors one by one may pass just two: the first so far, and the new one.
        """
        in_order = sorted(errors, key=lambda error: error.at)
        first = in_order[0]
        if first.is_watchdogs:
            # A real watchdog only polls, so a store's timeout that falls due with its own is
            # reported first. Where the stamps are this near, their order is the machine's load.
            near = [each for each in in_order if each.at <= first.at + self.slack_s]
            if stores := [each for each in near if each.symptom == "store_timeout"]:
                first, in_order = stores[0], stores
        elif first.rank is not None:
            near = [each for each in in_order if self.may_echo(first.symptom, first.at, each.at)]
            if causes := [each for each in near if self._may_be_cause(each, near)]:
                first, in_order = causes[0], causes
        for error in in_order:
            if _stands_for(error, first):
                first = error
        return next(index for index, error in enumerate(errors) if error is first)

    def _may_be_cause(self, error: ErrorStamp, errors: Sequence[ErrorStamp]) -> bool:
        if error.symptom in self.echoes or error.rank is None or error.is_hearsay:
            return False
        # A handler that raises an error of its own is still answering the first one.
        return not any(
            each.rank == error.rank
            and each.at < error.at
            and each.symptom in self.echoes
            and not each.is_hearsay
            for each in errors
        )


def _stands_for(error: ErrorStamp, other: ErrorStamp) -> bool:
    alike = error.symptom == other.symptom or (error.is_own and other.is_own)
    is_lower = error.rank is not None and other.rank is not None and error.rank < other.rank
    return error.at == other.at and alike and is_lower


SUPERVISED = ErrorOrder(
    # Every member of a group raises a mismatch, the innocent too. And a supervisor sees a death
    # itself, so to it `killed` is only a launcher's report of one.
    own=tuple(symptom for symptom in _NOT_WAITING if symptom not in ("mismatch", "killed")),
    echoes=(*_BROKEN_CONNECTIONS, "killed"),
    # A timeout on gloo closes the rank's connections before it raises, and a death is noticed by
    # polling.
    slack_s=0.5,
)
"""For real processes, whose errors are stamped by one host's clock."""

SIMULATED = ErrorOrder(own=SUPERVISED.own, echoes=(), slack_s=0.0)
"""For the simulator, which reports each cause before its effects, even within one instant."""

LOGGED = ErrorOrder(
    # In a log the launcher's report is all there is of a death, and no wait leads to a mismatch.
    own=_NOT_WAITING,
    echoes=_BROKEN_CONNECTIONS,
    # A launcher or a scheduler may take minutes to log a death.
    slack_s=math.inf,
    # Stamps are read in whole seconds, and come from the clocks of many hosts.
    resolution_s=1.0,
)
"""For the logs of a job that has ended."""
