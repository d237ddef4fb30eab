"""The job that is tried, and what counts as its having come through."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hangsim.scenarios import ScenarioError, format_duration
from hangsim.scenarios.errors import quoted

from ... import injection
from ...protocol.profile import CARRIER_TIMEOUT_S

DIR = "{dir}"
PATIENCE = "2h"

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_FOR_A_SHELL = re.compile(r"^[();<>|&]+$|[$`*?\n]|^[~#]")


@dataclass(frozen=True)
class TrialTerms:
    """The options that every trial of a job shares."""

    command: Sequence[str]
    same: Sequence[str]
    check: str | None
    rerun: bool
    patience_s: float
    backend: str | None
    fake_gpus: int | None

    @classmethod
    def of(
        cls,
        command: Sequence[str | os.PathLike[str]],
        same: Paths = (),
        check: str | None = None,
        rerun: bool = False,
        patience: injection.Duration | None = None,
        backend: str | None = None,
        fake_gpus: int | None = None,
    ) -> "TrialTerms":
        """From what a user gave. Refuses all that can be refused before the job has run."""
        words = injection.command_words(command)
        paths = [same] if isinstance(same, str | os.PathLike) else same
        named = [os.path.normpath(each) for each in paths]
        for path in named:
            if not f"{path}/".startswith(f"{DIR}/"):
                raise ScenarioError(
                    f"same: {quoted(path)} is not in {DIR}, so one trial would find another's "
                    f"file there. Have the job write to {DIR}, and name it like '{DIR}/model.pt'."
                )
        if named and not any(DIR in word for word in words):
            raise ScenarioError(
                f"same: the command has no {DIR}, so it cannot write there. Add one, as in "
                f"train.py --out '{DIR}'."
            )
        if check is not None:
            words_of(check)
        patience_s = injection.seconds("patience", PATIENCE if patience is None else patience)
        assert patience_s is not None
        if patience_s > CARRIER_TIMEOUT_S / 2:
            longest = format_duration(CARRIER_TIMEOUT_S / 2)
            raise ScenarioError(f"patience: {quoted(patience)} is too long. The most is {longest}.")
        return cls(words, named, check, bool(rerun), patience_s, backend, fake_gpus)

    def command_with(self, variables: Mapping[str, str]) -> list[str]:
        assigned = [f"{name}={value}" for name, value in variables.items()]
        given, rest = without_env(self.command)
        assigned += (f"{name}={value}" for name, value in given.items() if name not in variables)
        return ["env", *assigned, *rest] if variables else list(self.command)


def without_env(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """`env A=1 torchrun` is torchrun, and can start warm."""
    count = next((at for at, it in enumerate(words[1:], 1) if not _ASSIGNMENT.fullmatch(it)), 0)
    if words[0] != "env" or not count or words[count].startswith("-"):
        return {}, words
    pairs = (word.partition("=") for word in words[1:count])
    assigned = {name: value for name, _, value in pairs}
    return ({}, words) if "PATH" in assigned else (assigned, words[count:])


def words_of(line: str) -> list[str]:
    """A line that needs no shell is spared one, since what a shell starts is never warm."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    path = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{os.path.dirname(sys.executable)}"
    try:
        words = list(lexer)
    except ValueError as error:
        raise ScenarioError(f"check: {quoted(line)} is not a command: {error}.") from None
    if not words:
        raise ScenarioError(f"check: the command is empty. Write it like 'python check.py {DIR}'.")
    is_plain = "\n" not in line and not any(map(_FOR_A_SHELL.search, words))
    return words if is_plain and shutil.which(words[0], path=path) else ["sh", "-c", line]
