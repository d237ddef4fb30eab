"""Takes a job back to an earlier moment, so that many futures can be played from one past."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .clock import Clock


class Savepoint:
    """A job between two events: the attributes of its clock, timers, parts and aides.

    All goes back into the same arrays, lists and dicts, because instructions hold on to them.
    """

    def __init__(self, clock: Clock, *others: object) -> None:
        self._clock = clock
        self._arrays: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        for holder in (clock, *clock.timers, *clock.parts, *clock.aides, *others):
            self._save(vars(holder))

    def restore(self) -> None:
        for array, values in self._arrays:
            array[...] = values
        for items, saved_items in self._lists:
            items[:] = saved_items
        for entries, saved_entries in self._dicts:
            entries.clear()
            entries.update(saved_entries)
        self._clock.reschedule()

    def _save(self, entries: dict[Any, Any]) -> None:
        self._dicts.append((entries, entries.copy()))
        for value in entries.values():
            kind = type(value)
            if kind is np.ndarray and value.flags.writeable:
                self._arrays.append((value, value.copy()))
            elif kind is list:
                self._lists.append((value, value.copy()))
            elif kind is dict:
                self._save(value)
