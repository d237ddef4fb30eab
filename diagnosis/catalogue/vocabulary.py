"""The terms in which one library's messages are described."""

import re
from typing import Literal, NamedTuple

from hangsim.scenarios import Symptom

from .phrases import Phrase


class Circumstance(NamedTuple):
    """An error whose words say too little, and the place in its traceback that says the rest."""

    error: str
    """Some words of the error."""
    frame: str = ""
    """A file's or a function's name, or some source without spaces. Empty for any place."""


class Sign:
    """One kind of message, or one part of a message, and what to make of it."""

    def __init__(
        self,
        name: str,
        symptom: Symptom | None,
        *templates: str,
        role: Literal["part", "wrapper", "alone"] = "part",
        weak: bool = False,
        outside: bool = False,
        survivable: bool = False,
        stall: bool = False,
        aborts: bool = False,
        unexplained: bool = False,
        echoes: tuple[str, ...] = (),
        says: str = "",
        blames_writer: str = "",
        blames_nobody: str = "",
        advice: tuple[str, ...] = (),
        raised_as: tuple[Circumstance, ...] = (),
        aftermath: bool = False,
        spreads: str = "",
    ) -> None:
        self.name = name
        self.symptom = symptom
        self.phrases = tuple(map(Phrase, templates))
        self.role = role
        """A wrapper quotes another error, maybe lines later. A launcher's lines stand alone."""
        self.weak = weak
        """Whether it is only a warning or an echo, unless it is raised."""
        self.outside = outside
        """Whether a launcher, a scheduler or the like writes it, and not a rank."""
        self.survivable = survivable
        """Whether a job may go on after it, and so show that it was no failure."""
        self.stall = stall
        """Whether it only says that a wait goes on. It counts if the job got no further."""
        self.aborts = aborts
        """Whether its writer then aborts, so that a launcher's report tells who that was."""
        self.unexplained = unexplained
        """Whether it reports a death without its signal, which may be a watchdog's abort."""
        self.echoes = echoes
        """The signs and the types of exception that are this same failure, seen from elsewhere."""
        self.says = says
        """What happened, with `{who}`, `{length}`, `{call}`, `{peer}` and `{function}`."""
        self.blames_writer = blames_writer
        """Why the rank that wrote it is the likely culprit, where the symptom does not say so."""
        self.blames_nobody = blames_nobody
        """Why there is no rank to find."""
        self.advice = advice
        """What to try, with `{who}` for the culprit and `{host}` for its node."""
        self.raised_as = raised_as
        """The errors that are this one, though their own words do not say so."""
        self.aftermath = aftermath
        """Whether it follows from an end that had another cause, even where it is raised."""
        self.spreads = spreads
        """How a sound rank may get it from a peer, where the symptom is otherwise a rank's own."""


class Vocabulary:
    """What one library prints. A file in `vendors` or `frameworks` holds one, as `VOCABULARY`."""

    def __init__(
        self, *signs: Sign, prefix: str | None = None, progress: str | None = None
    ) -> None:
        self.signs = signs
        self.prefix = re.compile(prefix, re.ASCII) if prefix else None
        """Says who wrote a line, in groups named `worker` (its rank), `host` and `writer_pid`.

        `relay` is the host of a process that may only pass on another's error.
        """
        self.progress = progress
        """An expression for the lines that show a job at work."""
