"""Faults of the storage that a checkpoint is written to."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ...protocol.plan import Strike
from .declaring import Impossible, StruckRank, effect
from .process import delay, hang


@dataclass
class FileWrite:
    """A file that has been opened for a checkpoint, and is about to be written."""

    step: ClassVar[str] = "checkpoint"

    #: None if it is no local file.
    fd: int | None
    is_full: bool = False
    #: How much of the file gets written.
    fraction: float = 1.0
    #: To be called with a descriptor of the file, once the writer has put all into it.
    finish: Callable[[int], None] | None = None


@effect("torn_write", in_workers=True, awaits="write")
def torn_write(rank: StruckRank, strike: Strike, fraction: float) -> None:
    """A file's length is known only once it is written, so it is cut back before all else."""
    start = os.fstat(_local(rank.subject)).st_size

    def tear(fd: int) -> None:
        os.ftruncate(fd, start + int(fraction * (os.fstat(fd).st_size - start)))
        for pid in (rank.identity.pid, os.getpid()):
            os.kill(pid, signal.SIGKILL)

    rank.subject.fraction, rank.subject.finish = fraction, tear


@effect("disk_full", in_workers=True, awaits="write")
def disk_full(rank: StruckRank, strike: Strike) -> None:
    """The kernel refuses the write, so the error comes in the writer's own words."""
    fd, full = _local(rank.subject), os.open("/dev/full", os.O_WRONLY)
    os.dup2(full, fd, inheritable=False)
    os.close(full)
    rank.subject.is_full = True


@effect("storage_stall", in_workers=True, awaits="write")
def storage_stall(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    if duration is None:
        hang(rank, strike)
    else:
        delay(rank, strike, duration)


def _local(write: FileWrite) -> int:
    if write.fd is None:
        raise Impossible("the checkpoint is not written to a local file")
    return write.fd
