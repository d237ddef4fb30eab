"""Folders that the user names: a run directory that nodes share, and one for logs."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hangsim.diagnosis.logfolder import LAUNCHER_LOG, LogFolder, chunks_of, rank_log
from hangsim.scenarios import ScenarioError

from ..evidence.reading import JobEvidence

#: Tells a run's folder from one of the user's with such a name.
_MARK = ".hangsim-run"


@contextlib.contextmanager
def join(shared: Path) -> Iterator[Path]:
    """The folder of the run that is under way there, or else a new one.

    Supervisors hold a shared lock while they run. So a later job, which must not find its faults
    already spent, can tell that it is a later one.
    """
    import fcntl

    shared = shared.absolute()
    with contextlib.ExitStack() as stack:
        with _usable(shared), open(shared / ".hangsim-turn", "a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            names = (re.fullmatch(r"run-(\d+)", name) for name in os.listdir(shared))
            runs = sorted((int(match[1]), shared / match[0]) for match in names if match)
            folder = next((path for _, path in reversed(runs) if _is_ours(path)), None)
            running = stack.enter_context(open(shared / ".hangsim-running", "a+"))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
                folder = None
            fcntl.flock(running, fcntl.LOCK_SH)
            if folder is None:
                folder = shared / f"run-{runs[-1][0] + 1 if runs else 1}"
                folder.mkdir()
                (folder / _MARK).touch()
        yield folder


def check_logs(logs: Path, shared: Path | None) -> None:
    """Fails now, rather than after the job has run."""
    if shared and Path(os.path.realpath(shared)).is_relative_to(os.path.realpath(logs)):
        raise ScenarioError(
            f"--run-dir {shared}: it keeps every run's record, which diagnose would read along "
            f"with --logs {logs}. Name a folder outside that one."
        )
    LogFolder(logs).check()


def save_logs(evidence: JobEvidence, folder: Path, reported: Callable[[int], int]) -> list[str]:
    """Each rank's standard error, all its attempts in one file, the launchers', and any dumps.

    Returns a note for each file in their way, such as one that the job itself has written.
    """
    sources: dict[str, list[Path]] = {}
    for attempt in evidence.attempts():
        for rank, process in attempt.items():
            sources.setdefault(rank_log(reported(rank)), []).append(process.log)
    for key, spawned in evidence.spawned.items():
        if key not in evidence.processes:
            sources.setdefault(LAUNCHER_LOG, []).append(spawned.log)
    sources |= {dump.name: [dump] for dump in sorted(evidence.folder.glob("dumps/*"))}
    logs = {name: chunks_of(filter(Path.exists, parts)) for name, parts in sources.items()}
    return [
        f"{folder / name} is not hangsim's log: it appeared during the run, and was left alone."
        for name in LogFolder(folder).write(logs)
    ]


def _is_ours(run: Path) -> bool:
    return os.path.exists(run / _MARK)


@contextlib.contextmanager
def _usable(shared: Path) -> Iterator[None]:
    try:
        shared.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ScenarioError(
            f"--run-dir {shared}: {error.strerror}. Name a folder that can be written."
        ) from None
