"""Has a scenario's restarted ranks read gloo's old addresses, as ranks that start apart do.

A scenario's ranks are lined up before they begin. That would let them replace every address just
before it is read, which real ones did in none of seven restarts.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

#: C++ does not keep the Python half of a store alive.
_held: list[Any] = []


def with_old_addresses(store: Any, rank: int) -> Any:
    """The store itself, unless an earlier attempt left this rank's address in it."""
    if not store.check([f"default_pg/0//cpu//0/{rank}"]):
        return store
    _held.append(_OutrunStore(store))
    return _held[-1]


class _OutrunStore(dist.Store):  # type: ignore[name-defined, misc]
    """A store in which a new value comes too late to replace an old one. init fails on it."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: Any) -> None:
        if not self._store.check([key]):
            self._store.set(key, value)

    def get(self, key: str) -> Any:
        return self._store.get(key)

    def add(self, key: str, value: int) -> Any:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> Any:
        return self._store.check(keys)

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._store.wait(keys, *timeout)

    def clone(self) -> _OutrunStore:
        return self
