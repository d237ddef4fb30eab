"""How the members of a communicator find each other once they have its id.

NCCL does that over sockets of its own, so it goes on when the store is gone. Here the id names a
folder in the run directory.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterable
from pathlib import Path

_POLL_S = 0.003


class Refused(Exception):
    """A peer that was known to listen has gone, and the retries have run out."""


class Expired(Exception):
    """A non-blocking communicator's timeout has passed."""


class Bootstrap:
    """NCCL's bootstrap network, as one member of a communicator sees it."""

    def __init__(self, folder: Path, index: int, retry_s: float, limit_s: float | None) -> None:
        self.folder = folder
        self._index = index
        self._retry_s = retry_s
        self._limit_s = limit_s
        #: Whether it waits for others, with no timer running.
        self.is_idle = False
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when the process dies, and a fork does not inherit it.
        draft = folder / f"draft-{index}"
        self._presence = draft.open("w")
        fcntl.lockf(self._presence, fcntl.LOCK_EX)
        draft.replace(folder / f"member-{index}")

    def meet(self, name: str, others: Iterable[int], known: Iterable[int] = ()) -> None:
        """Waits for the others to come to the same point, however long that takes.

        Only the death of a `known` peer, one that this rank connects to, ends the wait.
        """
        (self.folder / f"{name}-{self._index}").touch()
        started, refused_since = time.monotonic(), None
        awaited, known = set(others) - {self._index}, set(known) - {self._index}
        try:
            while awaited := {i for i in awaited if not (self.folder / f"{name}-{i}").exists()}:
                now = time.monotonic()
                if refused_since is None and any(map(self.is_gone, known & awaited)):
                    refused_since = now
                self.is_idle = refused_since is None and self._limit_s is None
                if refused_since is not None and now > refused_since + self._retry_s:
                    raise Refused
                if self._limit_s is not None and now > started + self._limit_s:
                    raise Expired
                time.sleep(min(_POLL_S + (now - started) / 20, 0.05))
        finally:
            self.is_idle = False

    def is_gone(self, index: int) -> bool:
        """The member was there, and has died or closed the communicator. Not for oneself."""
        try:
            fd = os.open(self.folder / f"member-{index}", os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        finally:
            os.close(fd)
        return True

    def close(self) -> None:
        self._presence.close()
