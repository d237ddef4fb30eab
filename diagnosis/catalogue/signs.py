"""The catalogue, read backwards: the phrases by which a message is known, and what each shows.

A phrase is a message's template, or a part of one, so that a message which was cut short or cut
into is still known. Phrases match `squeezed` text, where line breaks no longer matter.
"""

import importlib
import pkgutil
import re
from types import ModuleType

from hangsim.scenarios import Symptom

from . import frameworks, pytorch, vendors
from .phrases import squeezed
from .vocabulary import Sign, Vocabulary


def _vocabularies(package: ModuleType) -> list[Vocabulary]:
    files = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(file.name).VOCABULARY for file in files]


def _ranked(vocabularies: list[Vocabulary]) -> tuple[Sign, ...]:
    signs = (sign for vocabulary in vocabularies for sign in vocabulary.signs)
    return tuple(sorted(signs, key=lambda sign: (sign.symptom is None, sign.weak)))


_STACK = [*_vocabularies(vendors), pytorch.VOCABULARY]
VOCABULARIES = [*_vocabularies(frameworks), *_STACK]

SIGNS = _ranked(VOCABULARIES)
"""Of the signs in one message the first here decides. torch's come last, as it quotes the rest."""
NAMED = {sign.name: sign for sign in SIGNS}

SCHEDULER_ENDS = ("time_limit", "preempted", "requeued")
"""The signs of a job that was ended for the scheduler's own reasons, whatever state it was in."""

# To the engines, which see what each rank did, a framework's error is the script's own.
_ERRORS = [
    sign
    for sign in _ranked(_STACK)
    if sign.symptom and not (sign.weak or sign.stall or sign.aftermath)
]
_SIGKILL = re.compile(r"failed\(exitcode:-9\)|returncode=-9|task\d+:Killed")


def classify(text: str) -> Symptom | None:
    """The symptom that one error message shows, or None if it is nothing that the stack prints."""
    text = squeezed(text)
    for sign in _ERRORS:
        if any(phrase.anchor in text and phrase.pattern.search(text) for phrase in sign.phrases):
            return sign.symptom
    return "killed" if _SIGKILL.search(text) else None
