"""Makes one trial: runs the command with some faults, and looks at what it left."""

import dataclasses
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangsim.scenarios import Fault

from ... import injection
from ...evidence.reading import JobEvidence
from ...report import restarts
from ...supervisor import observe
from ...supervisor.job import JobSpec
from ...supervisor.launchers import Command
from .saved import SavedFile, difference
from .scheduler import TrialCommand, TrialScheduler
from .terms import DIR, TrialTerms, without_env, words_of
from .trial import TrialRun
from .visits import read_trace
from .workspace import Workspace

#: With three ranks or more, a sum's last bits depend on DDP's buckets, and a restart changes those.
_ROUNDING = 1e-5
_LAST_BYTES = 4000
_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class Setup:
    """How a trial's processes come to be, and for how long they may run."""

    #: Modules for a fork server to load. With none, every process starts afresh.
    preload: tuple[str, ...] = ()
    #: In a network of its own, no port is another trial's.
    is_isolated: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    #: By the wall clock, for a job whose own clock cannot jump.
    real_limit_s: float | None = None
    called_off: threading.Event | None = None
    logs: Path | None = None
    output: tuple[int, int] | None = None


class TrialRunner:
    """Runs trials of one job, on any number of threads."""

    def __init__(self, terms: TrialTerms) -> None:
        self.terms = terms
        job = self._job(terms.command, Setup(), Path())  # A bad command is refused before all else.
        assert isinstance(job.launcher, Command)
        #: The command as it is started, less any `env` before it.
        self.program = job.launcher.command
        self.workspace = Workspace()

    def close(self) -> None:
        self.workspace.close()

    def run(
        self, faults: Sequence[Fault], setup: Setup, healthy: Callable[[], TrialRun]
    ) -> TrialRun:
        """A job that exits 0 has its files compared, and is checked."""
        with self.workspace.folder() as folder:
            trial = self._run(folder, faults, setup)
            if trial.exit_code != 0:
                return trial
            wrong = self.mismatch(healthy(), trial) if self.terms.same else None
            wrong = wrong or self.failed_check(trial, setup)
            return dataclasses.replace(trial, missing=self.missing(trial), wrong=wrong)

    def run_healthy(self, setup: Setup) -> TrialRun:
        """Its folder is kept."""
        return self._run(self.workspace.new_folder(), (), setup)

    def missing(self, trial: TrialRun) -> str | None:
        return next((it for it in self.terms.same if not _in(trial, it).exists()), None)

    def mismatch(self, healthy: TrialRun, other: TrialRun) -> str | None:
        """How the first of the `same` files differs."""
        tolerance = _ROUNDING * (healthy.run.world_size > 2)
        for path in self.terms.same:
            one, another = (SavedFile(_in(each, path), each.folder) for each in (healthy, other))
            if found := difference(one, another, tolerance):
                return f"{path} {found}"
        return None

    def failed_check(self, trial: TrialRun, setup: Setup) -> str | None:
        """It runs as a job does, so that it too is warm, sees the GPUs and cannot be left over."""
        if self.terms.check is None:
            return None
        words = words_of(self.terms.check.replace(DIR, str(trial.folder)))
        with open(path := trial.folder.parent / "check.log", "wb") as log:
            job = dataclasses.replace(
                self._job(words, setup, trial.folder.parent), output=(log.fileno(), log.fileno())
            )
            code = _exit_code(observe(job)[1])
        if code == 0:
            return None
        said = _end_of(path, trial.folder).splitlines()[-1:]
        ending = "did not end" if code is None else f"exited with {code}"
        return " ".join([f"the check {ending}", *(f"({line[:200]})" for line in said)])

    def _run(self, folder: Path, faults: Sequence[Fault], setup: Setup) -> TrialRun:
        for name in ("dir", "tmp", "survey"):
            (folder / name).mkdir()
        words = [word.replace(DIR, str(folder / "dir")) for word in self.terms.command]
        reruns = self.terms.rerun and bool(faults)
        with open(folder / "stderr.log", "wb") as log:
            job = dataclasses.replace(
                self._job(words, setup, folder),
                name=injection.job_name(self.terms.command),
                faults=faults,
                strikes=injection.strikes_of(faults),
                scheduler=TrialScheduler(reruns, self.terms.patience_s, setup.called_off),
                survey=folder / "survey",
                logs=setup.logs,
                output=setup.output or (self.workspace.sink, log.fileno()),
            )
            run, evidence = observe(job)
        if not faults:
            injection.refuse_missing_gpu(run)
        attempts = evidence.attempts()
        first, *again = evidence.spawned.values()
        return TrialRun(
            faults,
            run,
            [
                {rank: read_trace(folder / "survey", process) for rank, process in each.items()}
                for each in attempts
            ],
            folder / "dir",
            exit_code=_exit_code(evidence),
            stopped=evidence.stopped[1] if evidence.stopped else None,
            requeued=first.ended if again else None,
            restart_warning=restarts.warning(job.experiment([]), attempts),
            last_words=_end_of(folder / "stderr.log", folder / "dir"),
            steps_kept=evidence.steps_kept,
        )

    def _job(self, words: Sequence[str], setup: Setup, folder: Path) -> JobSpec:
        terms = self.terms
        assigned, command = without_env(words)
        # Importing torch's compiler makes this folder, in a fork server too.
        cache = {_CACHE: os.environ.get(_CACHE) or str(folder.parent / "inductor")}
        job = injection.command_job(
            command, backend=terms.backend, fake_gpus=terms.fake_gpus, deadline=None
        )
        assert isinstance(job.launcher, Command)
        return dataclasses.replace(
            job,
            launcher=TrialCommand(job.launcher.command, folder / "tmp"),
            scheduler=TrialScheduler(False, terms.patience_s, setup.called_off),
            env={**cache, **job.env, **assigned, **setup.env},
            preload=setup.preload,
            is_isolated=setup.is_isolated,
            scratch_in=folder,
            fast_forward=True,
            real_deadline_s=setup.real_limit_s,
        )


def _in(trial: TrialRun, path: str) -> Path:
    return Path(path.replace(DIR, str(trial.folder)))


def _exit_code(evidence: JobEvidence) -> int | None:
    """Ranks that outlive their command are the scheduler's to end, and change nothing."""
    if evidence.stopped and evidence.stopped[1] != "orphans":
        return None
    return list(evidence.spawned.values())[-1].exit_code


def _end_of(log: Path, folder: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LAST_BYTES))
        return file.read().decode(errors="replace").replace(os.fspath(folder), DIR).strip()
