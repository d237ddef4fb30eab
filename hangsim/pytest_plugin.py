"""The `faultinject` fixture.

pytest imports this module in every project where hangsim is installed, so it loads nothing else
until a test asks for the fixture.
"""

from __future__ import annotations

import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .faultinject.injection import Duration, Target
    from .faultinject.report import ObservedRun
    from .scenarios import Fault

_FIXTURE = pytest.StashKey["FaultInjector"]()
_LOG_TAIL_LINES = 15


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
        backend: str = "gloo",
        launcher: str = "none",
        max_restarts: int = 0,
        deadline: Duration = "60s",
        cap_timeouts: Duration | None = None,
        env: Mapping[str, object] | None = None,
    ) -> ObservedRun:
        """Runs a function that takes no arguments, or a command, and returns the Run.

        Each of `ranks` processes (two, for a function, if left out) finds the environment that
        torchrun would give it. A command without `ranks` starts its own. The test is skipped if
        this host cannot do what it asks, and fails if no rank is seen or a fault never fires.
        """
        __tracebackhide__ = True
        from .diagnosis.run import NOTHING_SEEN
        from .faultinject.errors import JobLostError, UnfitJobError, UnsupportedError
        from .faultinject.injection import inject

        self._runs += 1
        logs = self._folder / f"run{self._runs}"
        logs.mkdir()
        try:
            with open(logs / "stdout.log", "ab") as stdout, open("/dev/null", "wb") as nowhere:
                run = inject(
                    target,
                    ranks=2 if ranks is None and callable(target) else ranks,
                    faults=faults,
                    backend=backend,
                    launcher=launcher,
                    max_restarts=max_restarts,
                    deadline=deadline,
                    cap_timeouts=cap_timeouts,
                    env=env,
                    logs=logs,
                    preload=["pytest", *self._preload],
                    output=(stdout.fileno(), nowhere.fileno()),
                )
        except (UnfitJobError, JobLostError):
            raise
        except UnsupportedError as error:
            pytest.skip(str(error))
        finally:
            # For capsys and -s, and for the report of a test that fails.
            print((logs / "stdout.log").read_text(errors="replace"), end="")
        (logs / "run.json").write_text(run.to_json())
        if not run.ranks:
            raise AssertionError(f"{NOTHING_SEEN}\n\n{run.story()}")
        if any(fault.fired_at_s is None for fault in run.faults):
            raise AssertionError(f"a fault never fired\n\n{run.story()}")
        return run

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
