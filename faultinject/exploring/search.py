"""`explore`: plans the trials, runs them side by side, and gathers what they show."""

import contextlib
import dataclasses
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from hangsim.diagnosis.logfolder import LogFolder
from hangsim.scenarios import Fault, ScenarioError, parse_fault
from hangsim.scenarios.errors import quoted

from .. import injection
from ..errors import UnsupportedError
from .casebook import Case, Casebook, Tried
from .ordering import Idea, fault_kinds, ideas_for, most_different_first, parse_shard
from .places import healthy_places, midway, resume_places
from .result import Exploration, Weakness
from .trials.rehearsal import DryRuns, rehearse
from .trials.runner import Setup, TrialRunner
from .trials.scheduler import CalledOff
from .trials.terms import PATIENCE, Paths
from .trials.terms import TrialTerms as TrialTerms
from .trials.trial import TrialRun
from .trials.visits import WRITES
from .verdicts.judging import judge

#: The first healthy run may take this long, even under a shorter budget.
_LEAST_FIRST_RUN_S = 600.0
_MOST_JOBS = 256


class SearchNews(NamedTuple):
    """How far a search has come, and the finding that was just confirmed, if one was."""

    done: int
    planned: int
    finding: Weakness | None = None


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found by then."""

    def __init__(self, exploration: Exploration) -> None:
        super().__init__()
        self.exploration = exploration


def explore(
    command: Sequence[str | os.PathLike[str]],
    *,
    same: Paths = (),
    check: str | None = None,
    rerun: bool = False,
    faults: str | Iterable[Fault | str] | None = None,
    patience: injection.Duration = PATIENCE,
    budget: injection.Duration = "10m",
    seed: int = 0,
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
    fake_gpus: int | None = None,
    backend: str | None = None,
    logs: str | os.PathLike[str] | None = None,
    progress: Callable[[SearchNews], None] | None = None,
) -> Exploration:
    """Runs a command many times, each with a fault at another place, and returns what broke it.

    `{dir}` in the command, `same` and `check` is a fresh folder for each trial. The files in `same`
    must end up as in a healthy run, and `check` must exit 0. With `rerun`, a command that fails is
    started once more. `patience` is in the job's time, which is fast-forwarded; `budget` is real.
    """
    terms = TrialTerms.of(command, same, check, rerun, patience, backend, fake_gpus)
    budget_s = injection.seconds("budget", budget) or 0.0
    kinds, share = fault_kinds(faults, bool(fake_gpus)), parse_shard(shard)
    if jobs is not None and not (type(jobs) is int and 1 <= jobs <= _MOST_JOBS):
        raise ScenarioError(f"jobs: {quoted(jobs)} is not a number from 1 to {_MOST_JOBS}.")
    if logs is not None:
        for folder in (Path(logs, "healthy"), *Path(logs).glob("finding-*")):
            LogFolder(folder).check()
    with contextlib.closing(TrialRunner(terms)) as runner:
        search = _Search(runner, budget_s, None if logs is None else Path(logs), progress)
        try:
            search.plan(kinds, seed, share)
            search.carry_out(jobs or len(os.sched_getaffinity(0)))
        except KeyboardInterrupt:
            raise SearchInterrupted(search.result(was_interrupted=True)) from None
        return search.result(was_interrupted=False)


class _Search:
    """One exploration, from its healthy runs to its last confirmation."""

    _dry: DryRuns

    def __init__(
        self,
        runner: TrialRunner,
        budget_s: float,
        logs: Path | None,
        progress: Callable[[SearchNews], None] | None,
    ) -> None:
        self._runner, self._terms = runner, runner.terms
        self._began, self._budget_s = time.monotonic(), budget_s
        self._logs = logs
        self._tell = progress or (lambda news: None)
        self._book = Casebook(runner.terms)
        self._ideas: list[Idea] = []
        self._tried: dict[int, Tried] = {}
        #: Trials go into the casebook in the planned order, so that a seed picks the same examples.
        self._filed = 0
        self._notes: list[str] = []
        self._is_over, self._is_abandoned = threading.Event(), threading.Event()

    def plan(self, kinds: Sequence[str], seed: int, share: slice) -> None:
        self._tell(SearchNews(0, 0))
        first_run = Setup(
            real_limit_s=max(self._budget_s, _LEAST_FIRST_RUN_S),
            logs=self._logs and self._logs / "healthy",
        )
        self._dry = dry = rehearse(self._runner, first_run)
        self._notes += dry.notes
        healthy, reruns = dry.healthy.attempts[0], self._terms.rerun
        places = healthy_places(dry.first.attempts[0], healthy)
        if dry.carries_state:
            places = [each for each in places if each.site.at not in WRITES]
        ideas = list(ideas_for(places, kinds, reruns=reruns))
        middle = midway(healthy)
        plain = Idea(middle, parse_fault(f"kill ranks={middle.rank} {middle.trigger}"))
        trial, tried = self._try(plain, dry.setup)
        if not ((blow := trial.blow) and trial.has_restarted_since(blow)):
            self._notes.append(
                "Nothing restarted the job, so its recovery was not tried. Give torchrun "
                "--max-restarts, or explore --rerun."
            )
        elif trial.exit_code == 0:
            resumed = resume_places(healthy, trial.attempts[blow.attempt + 1])
            resumed = [it for it in resumed if not (dry.carries_state and it.site.at in WRITES)]
            ideas += ideas_for(resumed, kinds, reruns=reruns, after=plain.fault)
        # What spoils every restart is best shown by the plainest one.
        leading = [plain] * ("kill" in kinds)
        leading += [dataclasses.replace(plain, is_uncured=True)] * bool(leading and dry.setup.env)
        rest = most_different_first([each for each in ideas if each not in leading], seed)
        self._ideas = [*leading, *rest][share]
        if self._ideas[:1] == [plain]:
            self._tried[0] = tried

    def carry_out(self, jobs: int) -> None:
        if self._dry.crowding and jobs > 1:
            self._notes.append(f"Trials ran one at a time, since {self._dry.crowding}.")
            jobs = 1
        queue = deque(at for at in range(len(self._ideas)) if at not in self._tried)
        running: dict[Future[Tried], int | Case] = {}
        with ThreadPoolExecutor(jobs) as pool:
            try:
                while self._fill(pool, jobs, queue, running):
                    left_s = None if self._is_over.is_set() else self._left_s
                    for future in wait(running, left_s, FIRST_COMPLETED).done:
                        with contextlib.suppress(CalledOff):
                            self._take(running.pop(future), future.result())
            finally:
                self._is_over.set()
                self._is_abandoned.set()

    def result(self, was_interrupted: bool) -> Exploration:
        self._file(to_the_end=True)
        book = self._book
        refuted = {key for key, case in book.cases.items() if book.is_refuted(case)}
        times = sorted({each.place.visit.time for each in self._ideas})
        points = [
            each.point.model_copy(
                update={
                    "outcome": "unknown" if each.judgement.key in refuted else each.point.outcome,
                    "order": times.index(each.idea.place.visit.time),
                }
            )
            for _, each in sorted(self._tried.items())
        ]
        interrupted = ["The search was interrupted."] * was_interrupted
        return Exploration(
            job=injection.job_name(self._terms.command),
            trials=len(self._tried),
            untried=len(self._ideas) - len(self._tried),
            real_s=round(time.monotonic() - self._began, 1),
            findings=book.findings(),
            points=points,
            notes=[*interrupted, *self._notes, *book.doubts(), *self._caveats()],
        )

    @property
    def _left_s(self) -> float:
        return max(self._began + self._budget_s - time.monotonic(), 0.0)

    def _fill(
        self,
        pool: ThreadPoolExecutor,
        jobs: int,
        queue: deque[int],
        running: dict[Future[Tried], int | Case],
    ) -> bool:
        """Confirmations come first, and outlast the budget. False if nothing is left to run."""
        if not self._left_s:
            self._is_over.set()
            queue.clear()
        is_last_call = not queue and not any(isinstance(it, int) for it in running.values())
        self._file(to_the_end=is_last_call)
        if self._ideas:
            self._tell(SearchNews(len(self._tried), len(self._ideas)))
        for number, case in enumerate(self._book.cases.values(), 1):
            if len(running) < jobs and (tried := case.next_to_repeat(is_last_call)):
                logs = self._logs and self._logs / f"finding-{number}"
                case.repeated.append(tried)
                case.is_being_confirmed, case.logs = True, str(logs) if logs else None
                cold = dataclasses.replace(
                    self._dry.setup, preload=(), called_off=self._is_abandoned, logs=logs
                )
                running[pool.submit(self._try_anyway, tried.idea, cold)] = case
        warm = dataclasses.replace(self._dry.setup, called_off=self._is_over)
        while queue and len(running) < jobs:
            running[pool.submit(self._try_anyway, self._ideas[queue[0]], warm)] = queue[0]
            queue.popleft()
        return bool(running)

    def _try(self, idea: Idea, setup: Setup) -> tuple[TrialRun, Tried]:
        if idea.is_uncured:
            setup = dataclasses.replace(setup, env={})
        trial = self._runner.run(idea.faults, setup, lambda: self._dry.healthy)
        verdict = judge(trial, self._terms, lambda: self._dry.healthy)
        return trial, Tried.of(idea, trial, verdict, setup.env)

    def _try_anyway(self, idea: Idea, setup: Setup) -> Tried:
        """One trial that cannot be made does not cost the others."""
        try:
            return self._try(idea, setup)[1]
        except UnsupportedError as error:
            return Tried.unknown(idea, str(error))

    def _take(self, task: int | Case, tried: Tried) -> None:
        if isinstance(task, int):
            self._tried[task] = tried
            return
        task.is_being_confirmed = False
        if tried.judgement.key == task.trials[0].judgement.key:
            task.proof = tried
            self._tell(SearchNews(len(self._tried), len(self._ideas), self._book.finding(task)))

    def _file(self, to_the_end: bool) -> None:
        while self._filed in self._tried or (to_the_end and self._filed < len(self._ideas)):
            if self._filed in self._tried:
                self._book.add(self._tried[self._filed])
            self._filed += 1

    def _caveats(self) -> Iterator[str]:
        if not self._ideas:
            return
        if env := self._dry.setup.env:
            assigned = " ".join(f"{name}={value}" for name, value in env.items())
            yield f"Trials ran with {assigned}. Without it, stock torchrun fails most restarts."
        if not (self._terms.same or self._terms.check):
            yield "Results were not compared. To find a wrong one, give --same or --check."
        tried = [each for _, each in sorted(self._tried.items())]
        if unfired := sum(each.judgement.outcome == "not_fired" for each in tried):
            yield f"In {unfired} of the trials, the job did not come to the fault's place."
        if slow := [each for each in tried if each.judgement.outcome == "unknown"]:
            yield (
                f"{len(slow)} of the trials had no verdict. After '{slow[0].idea.fault}': "
                f"{slow[0].judgement.explanation}"
            )
