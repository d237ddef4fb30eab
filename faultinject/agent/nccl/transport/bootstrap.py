"""How the members of a communicator find each other once they have its id.

NCCL does that over sockets of its own, so it goes on when the store is gone. Here the id names a
folder in the run directory.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterable
from math import inf
from pathlib import Path

from ....protocol.profile import Profile
from ...system import clock

_POLL_S = 0.003


class Refused(Exception):
    """A peer that was known to listen has gone, and the retries have run out."""


class Expired(Exception):
    """A non-blocking communicator's timeout has passed."""


class Bootstrap:
    """NCCL's bootstrap network, as one member of a communicator sees it."""

    def __init__(self, folder: Path, index: int, profile: Profile) -> None:
        self.folder = folder
        self._index = index
        self._retry_s = profile.bootstrap_retry_s
        self._limit_s = profile.nonblocking_timeout_s
        self._skew_s = profile.skew_s
        #: Whether it waits for others, with no timer running.
        self.is_idle = False
        folder.mkdir(parents=True, exist_ok=True)
        #: Whether an earlier process of this rank has used the id, so that nobody listens for it.
        self._is_used_up = (folder / f"member-{index}").exists()
        # The kernel drops this lock when the process dies, and a fork does not inherit it.
        draft = folder / f"draft-{index}"
        self._presence = draft.open("w")
        fcntl.lockf(self._presence, fcntl.LOCK_EX)
        if not self._is_used_up:
            draft.replace(folder / f"member-{index}")

    def meet(self, name: str, others: Iterable[int], dialled: Iterable[int] = ()) -> None:
        """Waits for the others to come to the same point, however long that takes.

        It is refused by a `dialled` peer that is gone by now. One that goes later is never noticed.
        """
        started, came_at = time.monotonic(), time.time()
        awaited, dialled = set(others) - {self._index}, set(dialled) - {self._index}
        is_refused = self._is_used_up or any(self._refuses(i, came_at) for i in dialled)
        if not is_refused:
            (self.folder / f"{name}-{self._index}").touch()
        try:
            while is_refused or (
                awaited := {i for i in awaited if not (self.folder / f"{name}-{i}").exists()}
            ):
                waited_s = time.monotonic() - started
                is_dialling = waited_s < self._skew_s
                if is_dialling and not is_refused:
                    is_refused = any(self._refuses(i, came_at) for i in dialled & awaited)
                self.is_idle = not (is_dialling or is_refused) and self._limit_s is None
                if is_refused and waited_s > self._retry_s:
                    raise Refused
                if self._limit_s is not None and waited_s > self._limit_s:
                    raise Expired
                limits = (self._skew_s, self._retry_s, self._limit_s or 0)
                next_s = min((each for each in limits if each >= waited_s), default=inf)
                clock.pause(min(_POLL_S + waited_s / 20, 0.05), until=started + next_s)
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
        if not (self._presence.closed or self._is_used_up):
            (self.folder / f"left-{self._index}").touch()
        self._presence.close()

    def _refuses(self, index: int, at: float) -> bool:
        """A process that is killed stops listening at once. One that leaves takes a moment."""
        if not self.is_gone(index):
            return False
        left = self.folder / f"left-{index}"
        return not left.exists() or left.stat().st_mtime < at - self._skew_s
