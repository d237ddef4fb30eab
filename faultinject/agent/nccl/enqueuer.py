"""Puts a call on a stream, once its communicator is built and its links are connected."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ...protocol.profile import Profile
from ...protocol.record import CallRing, State
from ...protocol.wording import Wording
from ..backend import OperatorCall
from ..tracking.damage import DeviceState
from . import kernels
from .communicator import TRANSFER_TAG, EmulatedCommunicator
from .connector import Connector
from .group import EmulatedGroup, is_checked
from .watchdog import EmulatedWatchdog
from .work import EmulatedWork

_dist: Any = dist


class Enqueuer:
    """ProcessGroupNCCL's `collective` and `pointToPoint`."""

    def __init__(
        self,
        profile: Profile,
        wording: Wording,
        connector: Connector,
        watchdog: EmulatedWatchdog,
        ring: CallRing,
        device: DeviceState,
    ) -> None:
        self._profile = profile
        self._wording = wording
        self._connector = connector
        self._watchdog = watchdog
        self._ring = ring
        self._device = device

    def collective(self, group: EmulatedGroup, call: OperatorCall) -> EmulatedWork:
        if is_checked():
            # torch's own check lives in the group that the emulation goes around.
            copies = tree_map_only(torch.Tensor, torch.clone, call.args)
            checked = call.operator.redispatch(call.keys, *copies, **call.kwargs)
            _dist.Work.unbox(checked[-1] if type(checked) is tuple else checked).wait()
        communicator = self._connector.communicator(group)
        sequence = call.group.sequences[None]
        work = self._work(group, call, communicator, sequence)
        links, peers = kernels.route(call, communicator, communicator.interconnect.node_count)
        self._connector.connect(communicator, links, peers)
        return self._launch(work, None, lambda: kernels.collective(call, communicator, sequence))

    def transfer(
        self, group: EmulatedGroup, call: OperatorCall, *, is_batched: bool, is_eager: bool
    ) -> EmulatedWork:
        """A lone send or recv builds a communicator of two. A batch uses the group's."""
        is_shared = is_batched or (is_eager and self._profile.eager_p2p_shares_communicator)
        pair = None if is_shared else sorted((group.index, call.peer))
        communicator = self._connector.communicator(group, pair)
        me, peer = communicator.index, communicator.members.index(group.members[call.peer])
        group.transfers += 1
        work = self._work(group, call, communicator, group.transfers)
        links = f"{me}-to-{peer}" if call.name == "send" else f"{peer}-to-{me}"
        if call.name == "recv":
            communicator.inbox(peer, TRANSFER_TAG)

        def kernel() -> None:
            communicator.connect(links, [peer])
            kernels.transfer(call, communicator, peer)

        if is_batched:
            return self._launch(work, links, kernel)  # The calls of a batch proceed together.
        self._connector.connect(communicator, links, [peer])
        return self._launch(work, peer, kernel)

    def _work(
        self,
        group: EmulatedGroup,
        call: OperatorCall,
        communicator: EmulatedCommunicator,
        sequence: int,
    ) -> EmulatedWork:
        """Its clock starts now: after the communicator is built, but before its links connect."""
        if communicator.is_aborted:
            raise self._wording.exception("communicator_aborted", rank=group.index)
        return EmulatedWork(
            call=call,
            communicator=communicator,
            sequence=sequence,
            index=group.index,
            prefix=group.prefix,
            wording=self._wording,
            nccl_version=self._profile.nccl_version,
            ring=self._ring,
            on_finish=self._watchdog.retire,
        )

    def _launch(
        self, work: EmulatedWork, stream: object, kernel: Callable[[], None]
    ) -> EmulatedWork:
        work.has_device_fault = self._device.is_doomed
        never_runs = self._device.stream_is_stalled or self._device.is_doomed
        self._ring.mark(work.call.number, State.UNSTARTED if never_runs else State.PENDING)
        self._watchdog.follow(work)
        if not never_runs:
            work.communicator.launch(stream, functools.partial(work.run, kernel))
        return work
