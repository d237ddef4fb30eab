"""A GPU's random numbers. Like a real one it has a generator of its own, but of the CPU's kind."""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .devices import CPU, name_of, place_for

HostGenerator: Any = torch.Generator
#: All the state of a real GPU's generator: its seed, and how far it has counted.
_COUNTER = struct.Struct("<QQ")
COUNTER_BYTES = _COUNTER.size
_lending = threading.Lock()


class _AnyGenerator(type(HostGenerator)):  # type: ignore[misc]
    """Keeps `isinstance(x, torch.Generator)` true for those that C++ made."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Stands for `torch.Generator`, which cannot make one for a GPU that is not there."""

    def __new__(cls, device: Any = CPU) -> Any:
        place = place_for(device)
        if place is None or place < 0:
            return HostGenerator(device)
        made = super().__new__(cls)
        made.place = place
        return made.manual_seed(HostGenerator.initial_seed(made))

    @property
    def device(self) -> torch.device:
        return torch.device(name_of(self.place))

    def manual_seed(self, seed: int) -> Generator:
        super().manual_seed(seed)
        self._counter, self._is_unused = (super().initial_seed(), 0), True
        return self

    def seed(self) -> int:
        return int(self.manual_seed(super().seed()).initial_seed())

    def initial_seed(self) -> int:
        return int(self._counter[0])

    def get_offset(self) -> int:
        return self._counter[1]

    def set_offset(self, offset: int) -> Generator:
        """Equal counters give equal numbers, and different ones unrelated numbers."""
        self._counter, self._is_unused = (self._counter[0], offset), False
        super().manual_seed(hash(self._counter) % 2**63)
        return self

    def get_state(self) -> Any:
        """A real GPU's state, and after it that of the CPU's kind."""
        counter = torch.tensor(list(_COUNTER.pack(*self._counter)), dtype=torch.uint8, device=CPU)
        return torch.cat([counter, HostGenerator.get_state(self)])

    def set_state(self, new_state: Any) -> Generator:
        if new_state.is_cuda or new_state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        self._counter = _COUNTER.unpack(bytes(new_state[:COUNTER_BYTES].tolist()))
        self.set_offset(self._counter[1])
        if len(new_state) > COUNTER_BYTES:
            super().set_state(new_state[COUNTER_BYTES:].clone())
        return self


class DefaultGenerator(Generator):
    """An element of `torch.cuda.default_generators`.

    Seeded like the CPU's, it starts where that one stands when it is first used. So a job that
    builds its model on the CPU and then draws on the GPU gets the numbers of a job without GPUs.
    """

    def __new__(cls, index: int) -> Any:
        made = HostGenerator.__new__(cls)
        made.place = index
        return made.manual_seed(torch.initial_seed())

    def get_state(self) -> Any:
        return Generator.get_state(self.begun())

    def begun(self) -> Generator:
        if self._is_unused and self._counter[0] == torch.initial_seed():
            HostGenerator.set_state(self, torch.default_generator.get_state())
        self._is_unused = False
        return self

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For an operator that takes no generator, and so draws from the CPU's."""
        host = torch.default_generator
        with _lending:
            own = host.get_state()
            host.set_state(HostGenerator.get_state(self.begun()))
            try:
                yield
            finally:
                HostGenerator.set_state(self, host.get_state())
                host.set_state(own)


@functools.cache
def default_generator(index: int) -> DefaultGenerator:
    made: DefaultGenerator = DefaultGenerator(index)
    return made


def copy_of(generator: Any) -> Any:
    return HostGenerator().set_state(HostGenerator.get_state(generator))
