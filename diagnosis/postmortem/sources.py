"""From the paths that a user names to streams of UTF-8, whatever their packing and encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING

from charset_normalizer.utils import identify_sig_or_bom

from hangsim.scenarios import ScenarioError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MOST_FILES = 50_000
MOST_UNPACKED_BYTES = 2**32
CHUNK_BYTES = 2**16

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed),
    b"BZh9": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
# zipfile raises RuntimeError for a password, and for a method of packing that it lacks.
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
_NOT_TEXT = {
    b"PK\x03\x04": "a checkpoint, or a zip archive that is cut short, piped or inside another",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x7fELF": "a program or a core dump",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
}
# These quote errors without their writers, and may be of an earlier run.
_RESULT = re.compile(rb'\{\s*("version": 1,\s*"scenario":|"traceEvents":)')
# Found in a run's folder beside its logs. Source code would be full of the messages that we seek.
_NOT_LOGS = frozenset(
    [
        ".arrow",
        ".bin",
        ".ckpt",
        ".distcp",
        ".html",
        ".ipynb",
        ".md",
        ".npy",
        ".parquet",
        ".pt",
        ".pth",
        ".py",
        ".pyc",
        ".safetensors",
        ".sh",
        ".so",
        ".yaml",
        ".yml",
    ]
)


class Unreadable(ScenarioError):
    """A file that is no log and no dump."""


@dataclass(frozen=True)
class InputFile:
    """A log or a Flight Recorder dump, before it is known which."""

    path: Path | None
    """None for standard input."""
    named: bool
    """Whether the user named it, or only its folder."""
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None
    """Where it is in an open archive. Its path then goes on from the archive's."""

    @property
    def name(self) -> str:
        return "<stdin>" if self.path is None else os.fsencode(self.path).decode(errors="replace")

    @property
    def size_bytes(self) -> int:
        """0 where it cannot be known."""
        if self.member:
            return self.member[1].file_size
        with contextlib.suppress(OSError, ValueError):
            return os.stat(self.path or 0).st_size
        return 0

    @property
    def rank(self) -> int | None:
        """The rank that a name like `rank3.log` or `trace_rank_3` claims."""
        name = self.path.name if self.path else ""
        match = re.search(r"(?<!local[-_])(?<!node[-_])rank[-_.]?(\d{1,6})(?!\d)", name, re.I)
        return int(match[1]) if match else None

    def chunks(self, on_read: Callable[[int], None], notes: list[str]) -> Iterator[bytes]:
        """The content. `on_read` is told of the bytes as stored, which add up to the size."""
        read_bytes = 0
        try:
            with self._open() as file:
                stored = io.BufferedReader(_Counted(file, on_read), CHUNK_BYTES)
                start = stored.peek(8)
                unpackers = (use for magic, use in _UNPACKERS.items() if start.startswith(magic))
                unpack = next(unpackers, None)
                for chunk in self._as_utf8(unpack(stored) if unpack else stored):
                    read_bytes += len(chunk)
                    if self.member and read_bytes > MOST_UNPACKED_BYTES:
                        raise _too_large(self.name)
                    yield chunk
        except _DAMAGE as error:
            if isinstance(error, ScenarioError):
                raise
            reason = getattr(error, "strerror", None) or error
            if not read_bytes:
                raise Unreadable(
                    f"{self.name}: cannot be read: {reason}. Name a log, a dump or a folder."
                ) from None
            notes.append(f"{self.name} breaks off ({reason}). What came before was read.")

    def _open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        if self.member:
            return self.member[0].open(self.member[1])
        return open(self.path, "rb") if self.path else _standard_input()

    def _as_utf8(self, stream: io.BufferedIOBase) -> Iterator[bytes]:
        # read1 hands over what a damaged archive held, where read would drop it with the error.
        chunks = iter(lambda: stream.read1(CHUNK_BYTES), b"")
        first = next(chunks, b"")
        for magic, what in _NOT_TEXT.items():
            if first.startswith(magic):
                raise Unreadable(f"{self.name}: this is {what}. Name a text log, or unpack it.")
        if not self.named and _RESULT.match(first):
            raise Unreadable(f"{self.name}: this is a saved Run or a trace. Name a text log.")
        content = itertools.chain([first], chunks)
        # PowerShell redirects to UTF-16. Only a byte order mark is believed: going by the text,
        # the library takes some UTF-8 logs with a few stray bytes for Chinese in UTF-16.
        encoding, _ = identify_sig_or_bom(first)
        if encoding in ("utf_16", "utf_32"):
            return map(str.encode, codecs.iterdecode(content, encoding, errors="ignore"))
        return content


def _too_large(name: str) -> ScenarioError:
    return ScenarioError(
        f"{name}: it unpacks to more than {MOST_UNPACKED_BYTES >> 30} GiB, which is the limit. "
        "Unpack it, and name the logs."
    )


def _too_many(name: str) -> ScenarioError:
    return ScenarioError(
        f"{name}: more than {MOST_FILES:,} files, which is the limit. Name the folder of one job."
    )


def find(paths: Iterable[str | os.PathLike[str]]) -> list[InputFile]:
    """Each file once: those named, those in the folders named, and standard input for `-`."""
    found: dict[str, InputFile] = {}
    for path in paths:
        given = os.fspath(path)
        if given == "-":
            found[given] = InputFile(None, named=True)
        elif os.path.isdir(given):
            files = list(_files_in(given))
            if not files:
                raise ScenarioError(f"{given}: this folder holds no logs. Name a log or a dump.")
            for file in files:
                found.setdefault(os.path.realpath(file), InputFile(file, named=False))
        elif os.path.exists(given):
            found[os.path.realpath(given)] = InputFile(Path(given), named=True)
        else:
            raise ScenarioError(
                f"{given}: no such file or folder. Name a log, a dump or a folder, "
                "or - for standard input."
            )
    if not found:
        raise ScenarioError("Nothing to read. Name a log, a dump or a folder of them.")
    return list(found.values())


def unzipped(
    source: InputFile, archives: contextlib.ExitStack, notes: list[str]
) -> list[InputFile]:
    """The logs and dumps in a zip archive, which `archives` keeps open. Else the file itself."""
    path = source.path
    # Not a pipe, which can be read only once. In a folder, a zip by another name is a checkpoint.
    if (
        path is None
        or not os.path.isfile(path)
        or not (source.named or path.suffix.lower() == ".zip")
    ):
        return [source]
    try:
        archive = archives.enter_context(zipfile.ZipFile(path))
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return [source]
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return [source]
    members = [each for each in archive.infolist() if _member_may_be_log(each)]
    if source.named and not members:
        raise ScenarioError(f"{source.name}: this archive holds no logs. Name a log or a dump.")
    is_crowded = len(members) > MOST_FILES
    if is_crowded or sum(each.file_size for each in members) > MOST_UNPACKED_BYTES:
        if source.named:
            raise (_too_many if is_crowded else _too_large)(source.name)
        notes.append(f"Skipped {source.name}: it holds too much to be a job's logs.")
        return []
    members.sort(key=lambda each: _by_number(each.filename))
    return [InputFile(Path(f"{path}/{each.filename}"), False, (archive, each)) for each in members]


def _member_may_be_log(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    return not (hidden or member.filename.endswith("/")) and _may_be_log(Path(*parts))


def would_find(paths: Iterable[str], file: Path) -> bool:
    """Whether a file, once it is there, would be taken for a log in one of these folders."""
    real = Path(os.path.realpath(file))
    folders = (os.path.realpath(path) for path in paths if os.path.isdir(path))
    return any(
        _may_be_log(real) and all(part[0] != "." for part in real.relative_to(folder).parts)
        for folder in folders
        if real.is_relative_to(folder)
    )


def _may_be_log(path: Path) -> bool:
    return not path.name.startswith(".") and path.suffix not in _NOT_LOGS


def _files_in(folder: str) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted((name for name in folders if name[0] != "."), key=_by_number)
        for name in sorted(names, key=_by_number):
            path = Path(parent, name)
            # Not a pipe, which would block: torch keeps one for dump requests beside its dumps.
            if _may_be_log(path) and os.path.isfile(path):
                count += 1
                if count > MOST_FILES:
                    raise _too_many(folder)
                yield path


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _standard_input() -> contextlib.AbstractContextManager[IO[bytes]]:
    if sys.stdin is None:
        raise OSError(0, "it is closed")
    return contextlib.nullcontext(sys.stdin.buffer)


class _Counted(io.RawIOBase):
    """A file that tells how much of it was read, so that a packed log shows progress too."""

    def __init__(self, file: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        room = memoryview(buffer)
        data = self._file.read(len(room))
        room[: len(data)] = data
        self._on_read(len(data))
        return len(data)
