"""The files that commands write. None replaces an input, or unasked a file of the user's.

They are checked before the work begins, which may take long and may not be repeatable, and again
when they are written. A page or a trace is sealed with its own digest, by which a later command
knows that hangsim wrote it and that nobody has changed it.
"""

import contextlib
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from hangsim.diagnosis import Run, logfolder
from hangsim.scenarios import ScenarioError

ForceOption = Annotated[bool, typer.Option("--force", help="Let -o replace a file.")]

_SEAL = "hangsim-sha256:"
_SEALED = re.compile(re.escape(_SEAL).encode() + rb'([0-9a-f]{64})( -->\n|"}})\Z')
_SEAL_BYTES = 100


def check_outputs(
    inputs: Iterable[str | Path],
    *,
    scenario: Path | None = None,
    force: bool = False,
    html: Path | None = None,
    trace: Path | None = None,
    logs: Path | None = None,
    run_dir: Path | None = None,
) -> None:
    """`scenario` is the file of `-o`. What is in the two folders is the engines' to check."""
    files = _given({"-o": scenario, "--html": html, "--trace": trace})
    folders = _given({"--logs": logs, "--run-dir": run_dir})
    taken = set(map(_identity, inputs)) if files else set()
    for flag, path in files.items():
        if os.path.isdir(path):
            raise ScenarioError(f"{flag} {path}: this is a folder. Name a file.")
        real = _real(path)
        others = (_real(other) for name, other in (files | folders).items() if name != flag)
        is_log = logs and real.parent == _real(logs) and logfolder.is_reserved(real.name)
        if _identity(path) in taken or is_log or any(o.is_relative_to(real) for o in others):
            raise ScenarioError(f"{flag} {path}: the command already uses this file. Name another.")
        taken.add(_identity(path))
        if not logfolder.is_writable(path if os.path.exists(path) else real):
            raise ScenarioError(f"{flag} {path}: cannot be written. Name another.")
        _check_replaceable(flag, path, force)


def files_of_command(command: Sequence[str]) -> Iterator[str]:
    """Those that it names: alone, after `=`, in a shell's line, or as a module to run."""
    yield from command
    words = [word for each in command for word in re.split(r"""[\s=,;:<>|&()'"]+""", each)]
    modules = (word.replace(".", os.sep) for word in words)
    named = (*words, *(module + end for module in modules for end in (".py", "/__main__.py")))
    yield from filter(os.path.isfile, named)
    yield from filter(None, [shutil.which(command[0])])


def save_scenario(path: Path, text: str, force: bool) -> None:
    _save("-o", path, text, force)


def save_page(path: Path, text: str) -> None:
    _save("--html", path, _sealed(f"{text}\n<!-- ", " -->\n"))


def save_pictures(
    html: Path | None, trace: Path | None, run: Run, beside: Run | None = None
) -> None:
    """Serves `--html` and `--trace`. For a crosscheck, `beside` is the simulated Run."""
    if html or trace:
        from hangsim.reports import pages

        runs = [beside, run] if beside else [run]
        if html:
            save_page(html, pages.run_page(*runs))
        if trace:
            events = pages.perfetto_trace(*runs).removesuffix("}")
            _save("--trace", trace, _sealed(events + ', "otherData": {"seal": "', '"}}'))


def _save(flag: str, path: Path, text: str, force: bool = False) -> None:
    _check_replaceable(flag, path, force)
    try:
        real = _real(path)
        real.parent.mkdir(parents=True, exist_ok=True)
        if real.is_file() and real.stat().st_nlink > 1:
            real.unlink()  # Its other names are copies that the user keeps.
        path.write_bytes(_encoded(text))
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}. Name another.") from None


def _check_replaceable(flag: str, path: Path, force: bool) -> None:
    if flag == "-o":
        # People edit scenarios, so one is replaced only when they ask.
        if os.path.lexists(path) and not force:
            raise ScenarioError(f"-o {path}: the file exists. Name another, or add --force.")
    # An empty file, a pipe or a device has nothing to lose.
    elif os.path.isfile(path) and os.path.getsize(path) and not _is_sealed(path):
        raise ScenarioError(
            f"{flag} {path}: hangsim has no record of writing this file as it is now. "
            "Name another, or move it away."
        )


def _sealed(before: str, after: str) -> str:
    return before + _SEAL + hashlib.sha256(_encoded(before)).hexdigest() + after


def _is_sealed(path: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _SEAL_BYTES))
        if seal := _SEALED.search(file.read()):
            before = path.read_bytes().removesuffix(seal[0])
            return hashlib.sha256(before).hexdigest() == seal[1].decode()
    return False


def _encoded(text: str) -> bytes:
    """A word of the command line may hold bytes that the locale could not decode."""
    return text.encode(errors=sys.getfilesystemencodeerrors())


def _given(paths: dict[str, Path | None]) -> dict[str, Path]:
    return {flag: path for flag, path in paths.items() if path}


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: str | Path) -> object:
    """The same for every name of one file, hard links too."""
    try:
        status = os.stat(path)
    except OSError:
        return _real(path)
    return status.st_dev, status.st_ino
