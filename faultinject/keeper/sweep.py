"""Ends every descendant of this process, and removes the segments that they left in /dev/shm."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

_SHM = Path("/dev/shm")
#: Helpers that remove a dead rank's segments and semaphores, and then exit by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANERS_GRACE_S = 1.0
#: The random names that torch, NCCL, CUDA and multiprocessing give to memory that ends with its
#: process. A file that the job named itself, such as a cached data set, is the user's.
_SEGMENT = re.compile(
    r"torch_\d+_\d+(_\d+)?|nccl-\w{6}|nccl-shm-(send|recv)-[\w-]+|cuda\.shm\.[0-9a-f.]+"
    r"|psm_[0-9a-f]{8}|sem\.mp-\w{8}"
)


def shm_files() -> set[str]:
    return set(os.listdir(_SHM)) if _SHM.is_dir() else set()


def sweep(shm_before: set[str], pids: set[int]) -> None:
    """`pids` are the processes that the job is known to have had."""
    in_use: set[str] = set()
    patience = time.monotonic() + _CLEANERS_GRACE_S
    # A process that forks while it is being killed leaves an orphan for the next round.
    while _has_children():
        for process in psutil.Process().children(recursive=True):
            if time.monotonic() >= patience or not _is_cleaner(process):
                pids.add(process.pid)
                in_use |= _mapped(process.pid)
                with contextlib.suppress(psutil.Error):
                    process.kill()
        time.sleep(0.005)
    forget_openmp({*pids, os.getpid()})
    ours = {
        name
        for name in shm_files() - shm_before
        if _SEGMENT.fullmatch(name)
        and (name in in_use or name.startswith(tuple(f"torch_{pid}_" for pid in pids)))
    }
    if ours:
        for name in ours.difference(*map(_mapped, psutil.pids())):
            with contextlib.suppress(OSError):
                (_SHM / name).unlink()


def forget_openmp(pids: set[int]) -> None:
    """LLVM's and Intel's OpenMP keep a file for each process, which only a full exit removes."""
    for pid in pids:
        with contextlib.suppress(OSError):
            (_SHM / f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False


def _mapped(pid: int) -> set[str]:
    try:
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {line.partition(f" {_SHM}/")[2] for line in lines}
