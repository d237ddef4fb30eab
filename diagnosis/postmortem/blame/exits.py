"""Culprits from what launchers report. Their "root cause" is only the first exit that they saw."""

import signal

from hangsim.diagnosis.catalogue.signs import SCHEDULER_ENDS
from hangsim.diagnosis.grammar import predicate
from hangsim.scenarios import RankSet

from ..logs.sightings import Sighting
from ..reconstruction.failure import exit_code
from ..reconstruction.inquiry import Inquiry
from ..result import Hint, Verdict

_SHELL_CODES = 120
"""From here up, an exit code stands for a signal or for the interpreter's own trouble."""
_MOST_DEATHS = 1024
_ABORTED = -6
_HINTS: dict[int, Hint] = {
    **dict.fromkeys((-4, -8, -11, 139), "crashed"),
    _ABORTED: "aborted",
    -7: "bus_error",
    -15: "terminated",
}


class Exits:
    """The ends of processes that torchrun, srun or another launcher reported."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._exits = [each for each in inquiry.sightings if each.symptom and exit_code(each)]
        self._reports = {
            _process(each): each for each in inquiry.sightings if each.shows("torchrun_report")
        }

    def killed(self) -> Verdict:
        failure = self._inquiry.failure
        if failure.shows(*SCHEDULER_ENDS):
            return Verdict("no rank had reported an error by then.")
        hint = None if failure.clearest.sign.says else _HINTS.get(exit_code(failure.first) or 0)
        if failure.first.weak:
            return Verdict(
                "watchdogs, launchers and people end victims in that way too.", hint=hint
            )
        deaths = [
            each
            for each in failure.at_first[:_MOST_DEATHS]
            if exit_code(each) or "rank" in each.fields
        ]
        placed = [(each, ranks) for each in deaths if (ranks := self._ranks_of(each))]
        if not placed:
            return Verdict("the report does not say which global rank it was.", hint=hint)
        ranks = RankSet.union(ranks for _, ranks in placed)
        if failure.first.sign.unexplained:
            return Verdict(
                f"{ranks.label} died before any error was logged.", ranks, "medium", "failed"
            )
        reports = [report for each, _ in placed if (report := self._report_of(each))]
        assumed = not reports and not self._inquiry.waiting and "local_rank" in placed[0][0].fields
        return Verdict(
            predicate(ranks, "was killed by a signal that the launcher did not send.")
            + " That takes the job to be on one node." * assumed,
            ranks,
            "high" if len(reports) == len(placed) else "medium",
            "failed",
            tuple(report.as_evidence("its global rank") for report in reports[:1]),
            hint,
        )

    def first_to_raise(self) -> Verdict | None:
        """If no rank raised for having waited, the first to exit with an error had its own."""
        first = next((each for each in self._exits if exit_code(each) == 1), None)
        inquiry = self._inquiry
        others_raised = any(
            each.shows("exception") and each.symptom not in (None, inquiry.failure.symptom)
            for each in inquiry.sightings
        )
        if first is None or others_raised or len(ranks := self._ranks_of(first)) != 1:
            return None
        reason = f"{ranks.label} was the first to exit, and no rank raised any other error."
        return Verdict(reason, ranks, "medium", "failed", (first.as_evidence("the first exit"),))

    def first_to_abort(self) -> Verdict | None:
        """The abort that follows a device's fault in its log, unless all on the node were told."""
        faults = [each for each in self._inquiry.failure.sightings if each.sign.aborts]
        fault = min(faults, key=lambda each: each.place)
        devices = [each.fields["device"] for each in faults if "device" in each.fields]
        later = (
            each for each in self._exits if each.file == fault.file and each.place > fault.place
        )
        first = next(later, None)
        if first is None or exit_code(first) != _ABORTED or len(set(devices)) < len(devices):
            return None
        if len(ranks := self._ranks_of(first)) != 1:
            return None
        reason = f"{ranks.label} was the first to abort after it."
        report = self._report_of(first) or first
        return Verdict(reason, ranks, "medium", "failed", (report.as_evidence("the abort"),))

    def left_silently(self) -> Verdict | None:
        """A rank that exits without a word did so by itself, if we would have heard the word."""
        code = exit_code(self._exits[0]) if self._exits else None
        if code is None or not 0 < code < _SHELL_CODES:
            return None
        first, sightings = self._exits[0], self._inquiry.sightings
        spoke = RankSet(each.rank for each in sightings if each.symptom and each.rank is not None)
        ranks = self._ranks_of(first, may_have_waited=code == 1) - spoke
        if len(ranks) != 1 or (code == 1 and ranks - self._inquiry.roster.named_by_file):
            return None
        reason = f"{ranks.label} exited with an error code, and logged no error."
        return Verdict(reason, ranks, "medium", "failed", (first.as_evidence("the first exit"),))

    def killed_besides(self, ranks: RankSet) -> Sighting | None:
        """The first exit, if it is a SIGKILL that nobody asked for, and not known to be theirs."""
        first = self._exits[0] if self._exits else None
        if first is None or first.weak or exit_code(first) != -signal.SIGKILL:
            return None
        return None if self._ranks_of(first, may_have_waited=True) & ranks else first

    def may_have_ended(self, ranks: RankSet) -> bool:
        """Whether torchrun's exits leave room for one of these ranks to be among them."""
        places = [each.number("local_rank") for each in self._exits]
        roster = self._inquiry.roster
        return not places or any(at is None or roster.ranks_at(at) & ranks for at in places)

    def _report_of(self, death: Sighting) -> Sighting | None:
        """The launcher's line that gives the process's global rank."""
        report = death if "rank" in death.fields else self._reports.get(_process(death))
        return report if report and "rank" in report.fields else None

    def _ranks_of(self, death: Sighting, *, may_have_waited: bool = False) -> RankSet:
        """The global ranks that a launcher's line is about, if they can be told."""
        roster, waiting, quiet = self._inquiry.roster, self._inquiry.waiting, self._inquiry.quiet
        if report := self._report_of(death):
            return RankSet([int(report.fields["rank"])])
        if death.shows("srun_failed"):
            # A task is a rank only if srun started the ranks itself, and not a launcher a node.
            tasks = death.listed_ranks
            by_elimination = len(waiting) > 1 and quiet == tasks
            one_a_rank = roster.labels_are_ranks or by_elimination or roster.named_by_file
            return tasks if one_a_rank and roster.launcher == "slurm" else RankSet()
        local = death.number("local_rank")
        if local is None:
            sure = len(quiet) == 1 and len(waiting) > 1 and roster.looks_whole
            return quiet if sure and not may_have_waited else RankSet()
        candidates = roster.ranks_at(local)
        if len(candidates) > 1 and not may_have_waited:
            candidates -= self._inquiry.surely_waiting
        return candidates if len(candidates) == 1 else RankSet()


def _process(sighting: Sighting) -> tuple[str | None, ...]:
    """Containers hand out the same process ids on every node."""
    return tuple(sighting.fields.get(key) for key in ("pid", "local_rank", "code"))
