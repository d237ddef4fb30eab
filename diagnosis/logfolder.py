"""The folder that `--logs` names: it gets one run's logs, and loses nothing of the user's.

A hidden manifest lists the digest of each log that hangsim wrote. Only a plain file that still has
that content is ever removed, so one that was since replaced, appended to or linked is the user's.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal

from hangsim.scenarios import ScenarioError

LAUNCHER_LOG = "launcher.log"
#: Followed by the rank, it names a Flight Recorder dump of emulated NCCL.
DUMP_PREFIX = "emulated_trace_rank_"

_MANIFEST = ".hangsim-logs"
_DRAFT = f"{_MANIFEST}.draft"
_HEADER = b"# The logs that hangsim wrote here. It replaces no others.\n"
_LOG = re.compile(rf"rank\d+\.log|launcher\.log|{DUMP_PREFIX}\d+")
_CHUNK_BYTES = 2**20


def rank_log(rank: int) -> str:
    return f"rank{rank}.log"


def is_reserved(name: str) -> bool:
    """Whether a log folder needs this name for itself."""
    return name in (_MANIFEST, _DRAFT) or _LOG.fullmatch(name) is not None


def chunks_of(paths: Iterable[Path]) -> Iterator[bytes]:
    """The content of some files, end to end."""
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk


def is_writable(path: Path) -> bool:
    """Whether it can be changed, or else made along with the folders above it."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    return os.access(nearest, os.W_OK) and (nearest == path or os.path.isdir(nearest))


class LogFolder:
    """A folder for each rank's standard error. The nodes of one job may all write to it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def check(self) -> None:
        """Refuses now what would be refused after the job has run. Changes nothing.

        Someone else's log is refused even if this job has no rank of that number, since
        `diagnose` would take it for a part of the job.
        """
        with self._usable():
            if not is_writable(self._path):
                raise PermissionError(0, "it cannot be written")
            if not self._path.exists():
                return
            # Listed first: another node makes the manifest before it makes any log.
            names = self._logs()
            if os.path.lexists(self._path / _MANIFEST):
                with self._manifest("rb") as manifest:
                    written = self._entries(manifest)
                    names = [name for name in self._logs() if not self._is_ours(name, written)]
            if names:
                raise self._refusal(*names)

    def write(self, logs: Mapping[str, Iterable[bytes]]) -> list[str]:
        """Puts these logs in the place of the last run's.

        Returns the names of logs that someone else has put there since `check`, which stay.
        Wherever this is killed, the folder has logs of one run only, all known to the manifest.
        """
        with self._usable():
            self._path.mkdir(parents=True, exist_ok=True)
            with self._manifest("a+b") as manifest:
                written = self._entries(manifest)
                for name in self._logs():
                    if self._is_ours(name, written):
                        (self._path / name).unlink()
                manifest.truncate(0)
                manifest.write(_HEADER)
                others = self._logs()
                for name, chunks in logs.items():
                    if name not in others:
                        self._add(name, chunks, manifest)
                return others

    def clear(self) -> None:
        """For the start of a run, which may be killed before it has written logs of its own."""
        self.write({})

    def _add(self, name: str, chunks: Iterable[bytes], manifest: BinaryIO) -> None:
        draft, digest = self._path / _DRAFT, hashlib.sha256()
        draft.unlink(missing_ok=True)
        with open(draft, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        manifest.write(_entry(digest.hexdigest(), name))
        manifest.flush()
        draft.rename(self._path / name)

    def _logs(self) -> list[str]:
        # In any case, since some file systems do not tell Rank0.log from rank0.log.
        return sorted(name for name in os.listdir(self._path) if _LOG.fullmatch(name.lower()))

    def _is_ours(self, name: str, written: set[bytes]) -> bool:
        path = self._path / name
        if not _is_plain(path):
            return False
        digest = hashlib.sha256()
        for chunk in chunks_of([path]):
            digest.update(chunk)
        return _entry(digest.hexdigest(), name) in written

    @contextlib.contextmanager
    def _manifest(self, mode: Literal["rb", "a+b"]) -> Iterator[BinaryIO]:
        """Open, and locked against other nodes."""
        path = self._path / _MANIFEST
        if os.path.lexists(path) and not _is_plain(path):
            raise self._refusal(_MANIFEST)
        with open(path, mode) as manifest:
            if sys.platform != "win32":
                import fcntl

                # Some network file systems have no locks. One node alone needs none.
                with contextlib.suppress(OSError):
                    fcntl.flock(manifest, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
            yield manifest

    def _entries(self, manifest: BinaryIO) -> set[bytes]:
        manifest.seek(0)
        if not _HEADER.startswith(manifest.read(len(_HEADER))):
            raise self._refusal(_MANIFEST)
        return set(manifest)

    def _refusal(self, name: str, *more: str) -> ScenarioError:
        others = f", nor {len(more):,} more logs there" * bool(more)
        return ScenarioError(
            f"--logs {self._path}: hangsim has no record of writing {self._path / name} as it is "
            f"now{others}. Name another folder, or move {'them' if more else 'it'} away."
        )

    @contextlib.contextmanager
    def _usable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ScenarioError(
                f"--logs {self._path}: {error.strerror}. Name a folder that can be written."
            ) from None


def _entry(digest: str, name: str) -> bytes:
    return f"{digest}  {name}\n".encode()


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
