"""The wait-for graph, and the culprits that follow from it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from hangsim.scenarios import RankSet

from .run import Wait

BlameRule = Literal["failed", "mismatch", "awaited", "cycle", "stuck", "none"]

_NOBODY = RankSet()


@dataclass(frozen=True)
class Blame:
    """The ranks that a job's trouble goes back to, and the rule that found them."""

    ranks: RankSet
    reason: BlameRule


@dataclass(frozen=True)
class WaitGraph:
    """A job as it stood at its first error, else at its end. An engine fills it in as observed."""

    at_s: float
    waits: list[Wait] = field(default_factory=list)
    """Ranks that raised at this moment still count as waiting."""
    reporters: RankSet = _NOBODY
    """Those with the first error. Only waits that lead from them count; all do, if it is empty."""
    failed: RankSet = _NOBODY
    """Those that have failed by themselves: killed, exited early, or with an error of their own."""
    mismatched: RankSet = _NOBODY
    """The `minority` of each collective on whose op or size the members differ."""
    stalled: RankSet = _NOBODY
    """Those alive that neither wait for a rank nor get anywhere."""
    working: RankSet = _NOBODY
    """Those that are getting somewhere. Without an error, waiting for them is no fault."""
    states: list[tuple[RankSet, str]] = field(default_factory=list)
    """What possible culprits were doing, as said of one: "was in load_model", "was killed"."""

    @cached_property
    def blame(self) -> Blame:
        if self.failed:
            return Blame(self.failed, "failed")
        if self.mismatched:
            return Blame(self.mismatched, "mismatch")
        waiting = RankSet.union(wait.ranks for wait in self._relevant)
        awaited = RankSet.union(wait.on for wait in self._relevant)
        excused = _NOBODY if self.reporters else self.working
        if sinks := awaited - waiting - excused:
            return Blame(sinks, "awaited")
        if cycle := self._cycles():
            return Blame(cycle, "cycle")
        at_dead_end = RankSet.union(wait.ranks for wait in self._relevant if not wait.on)
        stuck = (at_dead_end or self.reporters) if self.reporters else at_dead_end | self.stalled
        return Blame(stuck, "stuck" if stuck else "none")

    @cached_property
    def chain(self) -> list[Wait]:
        """The waits that lead to the culprits, nearest first; then any others that count."""
        remaining = dict(self._bits)
        reached, reporters = self.blame.ranks.bits, self.reporters.bits
        chain = []
        while layer := [(wait, ranks) for wait, (ranks, on) in remaining.items() if on & reached]:
            for wait, ranks in sorted(layer, key=lambda each: not each[1] & reporters):
                chain.append(wait)
                reached |= ranks
                del remaining[wait]
        return chain + [wait for wait in self._relevant if wait in remaining]

    @cached_property
    def _bits(self) -> dict[Wait, tuple[int, int]]:
        """Who is in each wait, and whom they wait for."""
        return {wait: (wait.ranks.bits, wait.on.bits) for wait in self.waits}

    @cached_property
    def _relevant(self) -> list[Wait]:
        if not self.reporters:
            return self.waits
        reached, before = self.reporters.bits, 0
        while reached != before:
            before = reached
            for ranks, on in self._bits.values():
                reached |= on if ranks & reached else 0
        return [wait for wait in self.waits if self._bits[wait][0] & reached]

    def _cycles(self) -> RankSet:
        if not self._relevant:
            return _NOBODY
        # Deadlocks are the rare case, and this import is a sixth of the command's start-up budget.
        import networkx

        waits = self._relevant
        masks = [self._bits[wait] for wait in waits]
        graph: networkx.DiGraph[int] = networkx.DiGraph()
        graph.add_edges_from(
            (waiter, awaited)
            for waiter, (_, on) in enumerate(masks)
            for awaited, (ranks, _) in enumerate(masks)
            if on & ranks
        )
        return RankSet.union(
            RankSet.union(waits[at].ranks for at in component)
            & RankSet.union(waits[at].on for at in component)
            for component in networkx.strongly_connected_components(graph)
        )
