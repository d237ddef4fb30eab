"""What gloo and NCCL each have to supply."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

from ..time.arrays import Action
from .channel import Channel
from .group import Group

Opened = TypeVar("Opened", bound=Channel[Any])


class Backend(ABC):
    """c10d's Backend: turns the steps on one group into the actions that its ranks go through."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.channels: list[Channel[Any]] = []

    @abstractmethod
    def creation(self) -> list[Action]:
        """What every rank does in init or new_group, once it has the store."""

    @abstractmethod
    def collective(self, step: Collective | Rooted) -> list[Action]: ...

    @abstractmethod
    def transfer(self, step: Transfer, *, is_batched: bool = False) -> list[Action]:
        """`is_batched` if it is made through `batch_isend_irecv`."""

    @abstractmethod
    def monitored_barrier(self, step: MonitoredBarrier) -> list[Action]: ...

    def open(self, channel: Opened) -> Opened:
        self.channels.append(channel)
        return channel
