"""What a rank says when something goes wrong, in the words of its torch release."""

from collections.abc import Callable
from dataclasses import dataclass

from hangsim.diagnosis import render, wording_of
from hangsim.scenarios import Symptom, Timeout

Text = Callable[[int], str]
"""What a given rank prints. Only the texts that someone reads are ever made."""


class Message:
    """A format of the catalogue and its fields, each a value or a function of the rank."""

    def __init__(self, name: str, torch: str, /, **fields: object) -> None:
        self.name = name
        self.wording = wording_of(name, torch)
        self._torch = torch
        self._fields = fields

    def __call__(self, rank: int) -> str:
        fields = {key: each(rank) if callable(each) else each for key, each in self._fields.items()}
        return render(self.name, self._torch, **fields)


@dataclass(frozen=True)
class Trouble:
    """An exception that some ranks raise, or an error that they log."""

    symptom: Symptom | None
    """None for a message that only echoes another rank's error."""
    text: Text
    timeout: Timeout | None = None
    """The timeout whose expiry this is."""
    own: bool = False
    """Whether the rank failed by itself, and not through waiting."""
    outside: bool = False
    """Whether it came from outside the job, whatever the ranks were doing."""
