"""Folders that the user names: a run directory that nodes share, and one for logs."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from hangsim.scenarios import ScenarioError

from ..evidence.reading import Evidence


@contextlib.contextmanager
def join(shared: Path) -> Iterator[Path]:
    """The folder of the run that is under way there, or else a new one.

    Supervisors hold a shared lock while they run. So a later job, which must not find its faults
    already spent, can tell that it is a later one.
    """
    import fcntl

    shared = shared.absolute()
    with contextlib.ExitStack() as stack:
        with _usable(shared, "--run-dir"), open(shared / "lock", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            numbers = (re.fullmatch(r"run-(\d+)", name) for name in os.listdir(shared))
            latest = max((int(match[1]) for match in numbers if match), default=0)
            running = stack.enter_context(open(shared / "running", "w+"))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
                latest += 1
            fcntl.flock(running, fcntl.LOCK_SH)
            (shared / f"run-{latest}").mkdir(exist_ok=True)
        yield shared / f"run-{latest}"


def prepare_logs(folder: Path) -> None:
    """Fails now, rather than after the job has run."""
    with _usable(folder, "--logs"):
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")


def save_logs(evidence: Evidence, folder: Path, reported: Callable[[int], int]) -> None:
    """Each rank's standard error, all its attempts in one file, and the launchers'."""
    sources: dict[str, list[Path]] = {}
    for attempt in evidence.attempts():
        for rank, process in attempt.items():
            sources.setdefault(f"rank{reported(rank)}.log", []).append(process.log)
    for key, spawned in evidence.spawned.items():
        if key not in evidence.processes:
            sources.setdefault("launcher.log", []).append(spawned.log)
    for name, parts in sources.items():
        with open(folder / name, "wb") as target:
            for part in filter(Path.exists, parts):
                with open(part, "rb") as source:
                    shutil.copyfileobj(source, target)


@contextlib.contextmanager
def _usable(folder: Path, option: str) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ScenarioError(
            f"{option} {folder}: {error.strerror}. Name a folder that can be written."
        ) from None
