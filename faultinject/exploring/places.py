"""Folds what a job did into the few places that stand for all of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from .result import Phase
from .trials.visits import STEP, WRITES, Site, Trace, Traces, Visit

#: One is `init` by another name, and the other waits for nobody.
_NO_PLACES = ("rendezvous", "set_timeout")


@dataclass(frozen=True)
class JobPlace:
    """A call site, on one kind of rank, in one iteration."""

    visit: Visit
    rank: int
    phase: Phase
    is_collective: bool

    @property
    def site(self) -> Site:
        return self.visit.site

    @property
    def trigger(self) -> str:
        """As a fault takes it."""
        nth, at = self.visit.nth, self.site.at
        words = f"{STEP}={nth}" if at == STEP else f"at={at} nth={nth}"
        return words + " attempt=2" * (self.phase == "resume")


def healthy_places(first: Traces, second: Traces) -> list[JobPlace]:
    """Only what both runs did alike can be struck again by its count."""
    places = []
    for rank in _kinds_of_rank(second):
        repeatable = set(first[rank].visits if rank in first else ())
        collectives = set(second[rank].collectives)
        for visits in _by_site(second[rank]).values():
            for visit, phase in _iterations([each for each in visits if each in repeatable]):
                places.append(JobPlace(visit, rank, phase, visit in collectives))
    return places


def resume_places(healthy: Traces, resumed: Traces) -> list[JobPlace]:
    """What only a restarted job does; its first call after loading, first save and last step."""
    places = []
    for rank in sorted(set(_kinds_of_rank(healthy)) & set(resumed)):
        trace, usual = resumed[rank], _by_site(healthy[rank])
        firsts = [visits[0] for visits in _by_site(trace).values()]
        training = next((each.time for each in trace.visits if each.steps), inf)
        loaded = max((each.time for each in trace.reads if each.time < training), default=0)
        wanted = [
            *(each for each in firsts if each.site not in usual),
            *[each for each in firsts if each.time > loaded][:1],
            *[each for each in firsts if each.site.at == "checkpoint" and each.steps][:1],
            # By then it has a checkpoint of its own to resume from.
            *[each for each in trace.visits if each.site.at == STEP][-1:],
        ]
        collectives = set(trace.collectives)
        places += [JobPlace(it, rank, "resume", it in collectives) for it in dict.fromkeys(wanted)]
    return places


def midway(healthy: Traces) -> JobPlace:
    """Where a kill makes a plain restart: between two steps, with a checkpoint behind them.

    It is on a rank that saves, since another may be there before the checkpoint is whole.
    """
    rank = min(healthy, key=lambda it: (not _saves(healthy[it]), not _by_site(healthy[it]), it))
    trace = healthy[rank]
    saved = min(_saves(trace), default=0)
    steps = [each for each in trace.visits if each.site.at == STEP and each.steps > saved]
    # A checkpoint that is written in the background has had time to finish.
    fit = [each for each in steps if each.steps >= trace.steps // 2 + 1][:1]
    rest = [each for visits in _by_site(trace).values() for each in visits]
    visit = fit[0] if fit else sorted(rest, key=lambda each: each.time)[len(rest) // 2]
    return JobPlace(visit, rank, "later", visit in trace.collectives)


def _saves(trace: Trace) -> list[int]:
    return [each.steps for each in trace.visits if each.site.at in WRITES and each.steps]


def _by_site(trace: Trace) -> dict[Site, list[Visit]]:
    found = defaultdict(list)
    for visit in trace.visits:
        # A thread that talks to the store is a heartbeat, and keeps time of its own.
        is_heartbeat = visit.site.at.startswith("store_") and not visit.is_on_main_thread
        if visit.site.at not in _NO_PLACES and not is_heartbeat:
            found[visit.site].append(visit)
    return found


def _kinds_of_rank(traces: Traces) -> list[int]:
    """One rank for each set of sites. Rank 0 is a kind of its own: it leads, and has the store."""
    kinds = {(rank == 0, frozenset(_by_site(traces[rank]))): rank for rank in sorted(traces)}
    return sorted(kinds.values())


def _iterations(visits: list[Visit]) -> Iterator[tuple[Visit, Phase]]:
    if len(visits) == 1:
        yield visits[0], "once" if visits[0].steps else "start-up"
    elif visits:
        yield visits[0], "first"
        if len(visits) > 2:
            yield visits[len(visits) // 2], "later"
        yield visits[-1], "last"
