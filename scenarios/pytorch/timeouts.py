"""A timeout in force."""

from dataclasses import dataclass

SET_TIMEOUT = "a set_timeout step"


@dataclass(frozen=True)
class Timeout:
    """A timeout, and where its value came from."""

    name: str
    value_s: float
    source: str

    @property
    def is_changed(self) -> bool:
        """Whether a set_timeout step gave it."""
        return self.source == SET_TIMEOUT
