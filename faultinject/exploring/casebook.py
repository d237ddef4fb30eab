"""Gathers trials by their cause, and says which to run again, afresh, to confirm each."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..protocol.record import State
from .ordering import Idea
from .result import Point, Weakness
from .trials.terms import TrialTerms
from .trials.trial import TrialRun
from .trials.visits import named
from .verdicts.judgement import Judgement
from .writing import inject_command

_MOST_TRIES = 4


@dataclass(frozen=True)
class Tried:
    """The little that is kept of a trial."""

    idea: Idea
    judgement: Judgement
    point: Point
    env: Mapping[str, str]
    #: The launcher's signal met another rank as it saved, which another run need not repeat.
    is_racy: bool

    @classmethod
    def unknown(cls, idea: Idea, why: str) -> "Tried":
        verdict = Judgement("unknown", explanation=why)
        return cls(idea, verdict, _point(idea, verdict), {}, is_racy=False)

    @classmethod
    def of(cls, idea: Idea, trial: TrialRun, verdict: Judgement, env: Mapping[str, str]) -> "Tried":
        blow = trial.blow
        is_racy = any(
            call.op == "checkpoint" and call.state == State.INSIDE
            for trace in trial.traces
            if blow and trace is not blow.trace and trace.process.life.signals
            for call in trace.process.calls.values()
        )
        return cls(idea, verdict, _point(idea, verdict, **_figures(trial)), env, is_racy)


@dataclass(eq=False)
class Case:
    """The trials that had one cause."""

    trials: list[Tried] = field(default_factory=list)
    #: Those that were run afresh, or are being.
    repeated: list[Tried] = field(default_factory=list)
    is_being_confirmed: bool = False
    #: The fresh run that showed it too.
    proof: Tried | None = None
    logs: str | None = None

    def next_to_repeat(self, is_last_call: bool) -> Tried | None:
        """While trials still come in, a better one may. Only at the end is one tried twice."""
        if self.proof or self.is_being_confirmed or len(self.repeated) >= _MOST_TRIES:
            return None
        fresh = [each for each in self.trials if each not in self.repeated]
        steady = [each for each in fresh if not each.is_racy]
        return next(iter(steady + (fresh + self.trials) * is_last_call), None)


class Casebook:
    """Every cause that a search has met, in the order in which it met them."""

    def __init__(self, terms: TrialTerms) -> None:
        self._terms = terms
        self.cases: dict[Hashable, Case] = {}

    def add(self, tried: Tried) -> None:
        if tried.judgement.cause is not None:
            self.cases.setdefault(tried.judgement.key, Case()).trials.append(tried)

    def finding(self, case: Case) -> Weakness:
        shown = case.proof or case.trials[0]
        idea, verdict = shown.idea, shown.judgement
        return Weakness(
            kind=verdict.outcome,
            stock=verdict.stock,
            fault=str(idea.fault),
            after_fault=idea.after and str(idea.after),
            where=verdict.where,
            trials=len(case.trials),
            explanation=verdict.explanation,
            advice=verdict.advice,
            command=inject_command(self._terms, idea.faults, shown.env),
            confirmed=case.proof is not None,
            env=dict(shown.env),
            logs=case.logs,
        )

    def findings(self) -> list[Weakness]:
        """The job's own first. One that no fresh run was left to confirm is still listed."""
        found = (self.finding(each) for each in self.cases.values() if not self.is_refuted(each))
        return sorted(found, key=lambda each: each.stock)

    def is_refuted(self, case: Case) -> bool:
        return not (case.proof or case.is_being_confirmed) and len(case.repeated) >= _MOST_TRIES

    def doubts(self) -> Iterator[str]:
        for case in filter(self.is_refuted, self.cases.values()):
            first, verdict = case.trials[0], case.trials[0].judgement
            yield (
                f"'{first.idea.fault}' gave a {verdict.outcome} at {verdict.where}, which "
                f"{_MOST_TRIES} fresh runs did not repeat. It may be a race, and is no finding."
            )


def _figures(trial: TrialRun) -> dict[str, Any]:
    run, blow = trial.run, trial.blow
    detected_s = gone_s = None
    if blow and (fired_s := run.faults[-1].fired_at_s) is not None:
        if blow.attempt < len(run.attempts):
            attempt = run.attempts[blow.attempt]
            detected_s, gone_s = attempt.detected_at_s, attempt.ended_at_s
        else:
            again_s = run.restart_error.at_s if run.restart_error else None
            detected_s = again_s if blow.attempt else run.detected_at_s
            gone_s = run.ended_at_s if trial.exit_code is not None else None
        detected_s, gone_s = (_since(fired_s, each) for each in (detected_s, gone_s))
    lost = run.steps_lost if trial.exit_code == 0 else None
    return {"detected_after_s": detected_s, "gone_after_s": gone_s, "steps_lost": lost}


def _point(idea: Idea, verdict: Judgement, **figures: Any) -> Point:
    site = idea.place.site
    return Point(
        where=site.where,
        within=named(site.within) if site.lines and site.within else None,
        op=site.op,
        rank=idea.place.rank,
        phase=idea.place.phase,
        order=0,
        fault=str(idea.fault),
        after_fault=idea.after and str(idea.after),
        outcome=verdict.outcome,
        stock=verdict.stock,
        **figures,
    )


def _since(start_s: float, at_s: float | None) -> float | None:
    return None if at_s is None else round(max(at_s - start_s, 0.0), 1)
