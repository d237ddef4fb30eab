"""Puts a call on a stream, once its communicator is built and its links are connected."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ...protocol.profile import Profile
from ...protocol.record import State
from ...protocol.wording import Wording
from ..backend import OperatorCall
from ..tracking.calls import CallTracker
from ..tracking.damage import DeviceState
from . import kernels
from .communicator import SOURCE, TRANSFER_TAG, EmulatedCommunicator
from .connector import Connector
from .gpuside import GpuSide
from .group import EmulatedGroup, is_checked
from .transport import routes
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
        calls: CallTracker,
        device: DeviceState,
        gpus: GpuSide,
    ) -> None:
        self._profile = profile
        self._wording = wording
        self._connector = connector
        self._watchdog = watchdog
        self._calls = calls
        self._ring = calls.ring
        self._device = device
        self._gpus = gpus

    def collective(self, group: EmulatedGroup, call: OperatorCall) -> EmulatedWork:
        if is_checked():
            # torch's own check lives in the group that the emulation goes around.
            copies = tree_map_only(torch.Tensor, torch.clone, call.args)
            checked = call.operator.redispatch(call.keys, *copies, **call.kwargs)
            _dist.Work.unbox(checked[-1] if type(checked) is tuple else checked).wait()
        communicator = self._connector.communicator(group)
        sequence = call.group.sequences[None]
        work = self._work(group, call, communicator, sequence)
        algorithm, rules = self._algorithm(call, communicator), self._profile.algorithms
        is_star = call.name in ("gather", "scatter")
        if not (is_star and communicator.is_connected(routes.MESH)):
            route = routes.route_of(call, algorithm, communicator.interconnect, rules)
            self._connector.connect(communicator, route)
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
        route = routes.LinkSet(links, [peer], [peer])
        if call.name == "recv":
            communicator.inbox(peer, TRANSFER_TAG)

        def kernel() -> None:
            communicator.connect(route)
            kernels.transfer(call, communicator, peer)

        if is_batched:
            return self._launch(work, links, kernel)  # The calls of a batch proceed together.
        self._connector.connect(communicator, route)
        return self._launch(work, peer, kernel)

    def _algorithm(self, call: OperatorCall, communicator: EmulatedCommunicator) -> str:
        rules, op, wording = self._profile.algorithms, routes.runs_as(call), self._wording
        if algorithm := self._calls.algorithm or rules.forced.get(op):
            return algorithm
        if op in rules.forced and communicator.size > 1:
            function = op.title().replace("_", "")
            warning = wording.text("no_algorithm", function=function, algorithm=rules.asked)
            error = wording.text("invalid_usage", nccl=self._profile.nccl_version, warning=warning)
            raise wording.exception("call_failed", source=SOURCE, error=error)
        return routes.tuned(call, communicator.interconnect, rules)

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
            emulated_group=group,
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
        self._gpus.launch(work)
        is_locked_out = self._watchdog.holds_lock_on(work)
        self._watchdog.follow(work)
        if not never_runs:
            work.communicator.launch(stream, functools.partial(work.run, kernel))
        if is_locked_out:
            forever: Any = torch.futures.Future()
            with self._calls.park():
                forever.wait()
        return work
