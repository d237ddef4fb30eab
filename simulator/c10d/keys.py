"""The keys that a script sets and gets itself."""

from collections.abc import Iterator

import numpy as np

from ..processes.messages import Trouble
from ..time.arrays import Ints, Mask
from .gate import Gate
from .store import Store, StoreGate
from .waits import Edges


class Key(StoreGate):
    """A key of the program's own. Once it is set, every `get` passes."""

    def __init__(self, store: Store, name: str) -> None:
        def expired(gate: Gate, seats: Ints) -> Trouble:
            return Trouble("store_timeout", store.expiry(name, timeout), timeout)

        timeout = store.timeout
        world = store.waits.ranks.all[None]
        super().__init__(
            store, world, self._passing, what=f"key {name!r}", timeout=timeout, on_timeout=expired
        )
        self.setters: Mask = np.zeros(world.shape, np.bool_)
        """The ranks whose program sets it."""
        everyone = np.ones(world.size, np.bool_)
        self._is_set: bool = bool(
            store.old_readers(f"key {name!r}", lambda: everyone & self._is_set).all()
        )
        self._setting: Mask = np.zeros(world.shape, np.bool_)

    def set(self, ranks: Ints) -> Ints:
        return self._call(ranks, setting=True)

    def get(self, ranks: Ints) -> Ints:
        return self._call(ranks, setting=False)

    def edges(self, counted: Mask) -> Iterator[Edges]:
        for edges in super().edges(counted):
            if edges.what == self._what:
                yield self.describe(self.waiting & counted & self.there(), self.setters)
            else:
                yield edges

    def _call(self, ranks: Ints, *, setting: bool) -> Ints:
        store = self._store
        at_once = ~(store.lost | store.silent)[ranks] & self._is_set
        slow = ranks[~at_once]
        if slow.size:
            self._setting[0, slow] = setting
            self._yet_to_pass += slow.size
            self._arrive(slow)
        return ranks[at_once]

    def _passing(self, there: Mask) -> Mask:
        self._is_set |= bool((there & self.waiting & self._setting).any())
        return there & self._is_set
