"""Tells what kind each file is, and reads them all as one job."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangsim.scenarios import ScenarioError
from hangsim.scenarios.files.document import Document, decode, parse

from . import configs, kubeflow, slurm
from .commands import Invocation, invocation, read_invocation
from .drafting import draft
from .findings import Findings, Value
from .launchers import read_accelerate
from .options import Options, Written
from .shell import Shell
from .shell.doubts import unmarked
from .shell.script import base_name

MOST_BYTES = 200_000

_SCRIPT_SUFFIXES = (".sbatch", ".slurm", ".sh", ".bash")
_TELLING_KEYS = ("pytorchReplicaSpecs", *configs.ACCELERATE_KEYS, *configs.DEEPSPEED_KEYS[:3])
_CONFIG_KEY = re.compile(rf"""(?m)(^ *|[{{,] *)["']?({"|".join(_TELLING_KEYS)})["']? *:""")
_SETS_UP_PYTHON = re.compile(r"activate|conda|bashrc|profile|modules|lmod", re.IGNORECASE)
_NAMES_A_CONFIG = ("config-file", "deepspeed", "deepspeed-config", "deepspeed-config-file")


@dataclass(frozen=True)
class Imported:
    """A scenario's text, and what its reader should know."""

    text: str
    notes: list[str]
    """What could not be resolved or was left out, each with its line."""
    guesses: list[str]
    """The keys whose values are guesses."""

    @property
    def data(self) -> dict[str, Any]:
        """What `load` takes."""
        return dict(parse(self.text, "the imported scenario").data)

    def report(self) -> list[str]:
        return [*self.notes, *[f"Guessed: {', '.join(self.guesses)}."] * bool(self.guesses)]


def import_files(paths: Sequence[str], name: str, into: str | None = None) -> Imported:
    """With `into`, the program is that scenario's."""
    files = {path: _text(path) for path in paths}
    findings = Findings()
    scripts = {path: text for path, text in files.items() if _is_script(path, text)}
    shell = Shell({os.path.basename(path): (path, text) for path, text in scripts.items()})
    documents = [
        each for path in files if path not in scripts for each in _documents(path, files[path])
    ]
    batch = [path for path, text in scripts.items() if slurm.has_directives(text)]
    manifests = [each for each in documents if configs.item_at(each, "kind") == "PyTorchJob"]
    if len(jobs := [*batch, *(each.place(()) for each in manifests)]) > 1:
        raise ScenarioError(f"{jobs[0]} and {jobs[1]} are two jobs. Import one at a time.")
    for manifest in manifests:
        kubeflow.read_manifest(manifest, shell, findings)
    for path in dict.fromkeys([*batch, *scripts]):
        if os.path.basename(path) not in shell.followed:
            shell.followed.add(os.path.basename(path))
            shell.read(scripts[path], path, slurm.read_directives(scripts[path], path, findings))
    found = _job_command(shell, files, findings)
    documents += _named_configs(found, shell, files, findings) if found else []
    accelerate = _read_configs([each for each in documents if each not in manifests], findings)
    if found:
        read_invocation(found, accelerate, findings)
    if accelerate.values and not (found and found.launcher):
        first = next(iter(accelerate.values.values()))
        read_accelerate(accelerate, Value("", "accelerate", first.place), findings)
    elif not found and (scripts or manifests):
        if not findings.found:
            raise ScenarioError(f"{paths[0]}: it has no #SBATCH line, and starts no Python job.")
        findings.note(jobs[0] if jobs else paths[0], "no command that starts the job was found.")
    for file, place in shell.unread.items():
        if not _SETS_UP_PYTHON.search(file):
            findings.note(place, f"{file} is not read. If it sets variables, import it too.")
    text, guesses = draft(findings, name, paths, into)
    return Imported(text, [*findings.notes, *findings.unused], guesses)


def is_job_file(path: str) -> bool:
    """Whether it is a file to import, and no scenario."""
    try:
        text = _text(path) if os.path.isfile(path) else ""
    except ScenarioError:
        return path.lower().endswith(_SCRIPT_SUFFIXES)
    return bool(text) and (_is_script(path, text) or bool(_CONFIG_KEY.search(text)))


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ScenarioError(
            f"{path}: cannot be read: {getattr(error, 'strerror', error)}."
        ) from None
    if len(content) > MOST_BYTES:
        raise ScenarioError(f"{path}: over the limit of {MOST_BYTES:,} bytes for a job's file.")
    text = re.sub(r"\r\n?", "\n", decode(content, path))
    return unmarked(text).replace("\0", "").replace("\N{NO-BREAK SPACE}", " ")


def _is_script(path: str, text: str) -> bool:
    is_named = Path(path).suffix.lower() in _SCRIPT_SUFFIXES
    return is_named or bool(re.match(r"\s*#!.*sh\b", text)) or slurm.has_directives(text)


def _documents(path: str, text: str) -> Iterator[Document]:
    """Those of a YAML or JSON file that describe a job. A manifest may stand among others."""
    if (tab := re.search(r"(?m)^ *\t[ \t]*[\w-]", text)) and not text.lstrip().startswith("{"):
        line = text.count("\n", 0, tab.start()) + 1
        raise ScenarioError(f"{path}:{line}: YAML cannot be indented with a tab. Use spaces.")
    pieces, lines, count = re.split(r"(?m)^---(?: .*)?$", text), 0, 0
    for piece in pieces:
        if piece.strip() and (
            len(pieces) < 3 or "PyTorchJob" in piece or _CONFIG_KEY.search(piece)
        ):
            document = parse("\n" * lines + piece, path)
            keys = {*configs.ACCELERATE_KEYS, *configs.DEEPSPEED_KEYS}
            is_config = isinstance(document.data, dict) and keys & set(document.data)
            if is_config or configs.item_at(document, "kind") == "PyTorchJob":
                count += 1
                yield document
        lines += piece.count("\n")
    if not count:
        raise ScenarioError(
            f"{path}: this is not a shell script, Accelerate's YAML, DeepSpeed's JSON or a "
            "PyTorchJob. For the program of a recording, use --into."
        )


def _job_command(shell: Shell, files: dict[str, str], findings: Findings) -> Invocation | None:
    """The last of the likeliest. Those before it mostly prepare data or test the nodes."""
    lines = {path: text.split("\n") for path, text in files.items()}
    written = (Written(each, lines[each.source], shell.doubts) for each in shell.commands)
    candidates = [found for each in written if (found := invocation(each))]
    if not candidates:
        return None
    chosen = max(reversed(candidates), key=lambda each: each.weight)
    place = chosen.written.command.place
    for other in candidates:
        if other.weight == chosen.weight and other.written.command.place != place:
            findings.note(other.written.command.place, f"left out: the job is taken from {place}.")
    return chosen


def _named_configs(
    found: Invocation, shell: Shell, files: dict[str, str], findings: Findings
) -> Iterator[Document]:
    """Those that the script writes itself. Any other must be among the files."""
    own, script = (found.written.options(words) for words in found.parts())
    at_hand = {os.path.basename(path) for path in files}
    accelerates = own.get("config-file") if found.launcher == "accelerate" else None
    for given in filter(None, (accelerates, (own | script).get(*_NAMES_A_CONFIG[1:]))):
        name = base_name(given.text)
        if name in shell.written:
            place, text = shell.written[name]
            source, _, line = place.rpartition(":")
            try:
                yield parse("\n" * int(line) + unmarked(text), source)
            except ScenarioError as error:
                findings.note(given.place, f"{given.name} is not resolved: {error}")
        elif name and name not in at_hand:
            shown = unmarked(given.text)
            findings.note(given.place, f"{given.name} {shown} is not read. Import it too.")
            if given is accelerates:
                findings.state("unread_config", True, given)


def _read_configs(documents: Sequence[Document], findings: Findings) -> Options:
    accelerate = Options()
    for document in documents:
        if any(configs.item_at(document, key) for key in configs.ACCELERATE_KEYS):
            accelerate |= configs.accelerate_options(document)
        else:
            configs.read_deepspeed_config(document, findings)
    return accelerate
