"""The `faultinject` fixture.

pytest imports this module in every project where hangsim is installed, so it loads nothing else
until a test asks for the fixture.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .faultinject.injection import Duration, Target
    from .faultinject.report import ObservedRun
    from .scenarios import Fault

_FIXTURE = pytest.StashKey["FaultInjector"]()
_LOG_TAIL_LINES = 15
#: By the wall clock. Only a job that never waits takes so long.
_LONGEST_TRIAL_S = 600.0


class _Unchosen(str):
    """A default that can be told from the same value in a caller's own words."""


class FaultInjector:
    """Runs jobs on real processes for one test."""

    def __init__(self, folder: Path, preload: list[str]) -> None:
        self._folder = folder
        self._preload = preload
        self._runs = 0
        self.has_failed = False

    def run(
        self,
        target: Target,
        *,
        ranks: int | None = None,
        faults: Iterable[Fault | str] = (),
        backend: str | None = None,
        launcher: str = "none",
        max_restarts: int = 0,
        deadline: Duration = _Unchosen("60s"),  # noqa: B008
        cap_timeouts: Duration | None = None,
        env: Mapping[str, object] | None = None,
        fake_gpus: int | None = None,
        fast_forward: bool = False,
    ) -> ObservedRun:
        """Runs a function that takes no arguments, or a command, and returns the Run.

        Each of `ranks` processes (two, for a function, if left out) finds the environment that
        torchrun would give it. A command without `ranks` starts its own. The backend is gloo if
        left out, or emulated NCCL with `fake_gpus`. The test is skipped if this host cannot do
        what it asks, and fails if no rank is seen or a fault never fires.

        With `fast_forward`, a `deadline` that is given is in the job's seconds. The default one
        stays by the wall clock, so that a long timeout can run out and a busy loop cannot go on.
        """
        __tracebackhide__ = True
        from .diagnosis.run import NOTHING_SEEN
        from .faultinject.injection import inject

        is_real = fast_forward and isinstance(deadline, _Unchosen)
        with self._running() as (logs, output):
            run = inject(
                target,
                ranks=2 if ranks is None and callable(target) else ranks,
                faults=faults,
                backend="gloo" if backend is None and fake_gpus is None else backend,
                fake_gpus=fake_gpus,
                launcher=launcher,
                max_restarts=max_restarts,
                deadline=None if is_real else deadline,
                real_deadline=deadline if is_real else None,
                fast_forward=fast_forward,
                cap_timeouts=cap_timeouts,
                env=env,
                logs=logs,
                preload=["pytest", *self._preload],
                output=output,
            )
        (logs / "run.json").write_text(run.to_json())
        if not run.ranks:
            raise AssertionError(f"{NOTHING_SEEN}\n\n{run.story()}")
        if any(fault.fired_at_s is None for fault in run.faults):
            raise AssertionError(f"a fault never fired\n\n{run.story()}")
        return run

    def withstand(
        self,
        command: Sequence[str | os.PathLike[str]],
        faults: Iterable[Fault | str],
        *,
        same: Iterable[str] = (),
        check: str | None = None,
        rerun: bool = False,
        patience: Duration | None = None,
        backend: str | None = None,
        fake_gpus: int | None = None,
        env: Mapping[str, object] | None = None,
        stock: bool = False,
    ) -> ObservedRun:
        """Makes one trial as `explore` does, with its options, and fails if that is a finding.

        A weakness that any plain PyTorch job has counts only with `stock`. If a mended job no
        longer comes to the fault's place, the test passes with a warning.
        """
        __tracebackhide__ = True
        from .faultinject.exploring import single
        from .faultinject.injection import PRELOAD

        terms = single.TrialTerms.of(command, same, check, rerun, patience, backend, fake_gpus)
        with self._running() as (logs, output):
            run, verdict = single.try_faults(
                terms,
                faults,
                preload=(*PRELOAD, *self._preload),
                env={name: str(value) for name, value in (env or {}).items()},
                real_limit_s=_LONGEST_TRIAL_S,
                logs=logs,
                output=output,
            )
        if verdict.outcome == "not_fired":
            warnings.warn("A fault never fired. Explore the job again.", stacklevel=2)
        if verdict.summary and (stock or not verdict.stock):
            raise AssertionError(f"{verdict.summary}\n\n{run.story()}")
        return run

    @contextlib.contextmanager
    def _running(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """A folder for a job's logs, and its output. Skips the test if this host cannot run it."""
        __tracebackhide__ = True
        from .faultinject import errors

        self._runs += 1
        logs = self._folder / f"run{self._runs}"
        logs.mkdir()
        try:
            with open(logs / "stdout.log", "ab") as stdout, open("/dev/null", "wb") as nowhere:
                yield logs, (stdout.fileno(), nowhere.fileno())
        except (errors.UnfitJobError, errors.UnfakeableError, errors.JobLostError):
            raise
        except errors.UnsupportedError as error:
            pytest.skip(str(error))
        finally:
            # For capsys and -s, and for the report of a test that fails.
            print((logs / "stdout.log").read_text(errors="replace"), end="")

    def evidence(self) -> str:
        """Where the logs are, and how each of them ends."""
        lines = [f"The logs are kept in {self._folder}"]
        for log in sorted(self._folder.glob("*/*.log")):
            tail = log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
            if tail and log.name != "stdout.log":
                lines += ["", f"{log.relative_to(self._folder)} ends:", *tail]
        return "\n".join(lines)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "faultinject_preload",
        "modules to import once, in the server that the faultinject fixture forks ranks from",
        type="args",
    )


@pytest.fixture
def faultinject(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[FaultInjector]:
    """Runs a function or a command on real ranks, with faults: `faultinject.run(train, ...)`."""
    folder = tmp_path_factory.mktemp("faultinject")
    injector = FaultInjector(folder, request.config.getini("faultinject_preload"))
    request.node.stash[_FIXTURE] = injector
    yield injector
    if not injector.has_failed:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (injector := item.stash.get(_FIXTURE, None)):
        injector.has_failed = True
        report.sections.append(("faultinject", injector.evidence()))
    return report
