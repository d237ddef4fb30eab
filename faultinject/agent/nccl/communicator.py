"""A communicator: its members, its links, its streams, and the gloo group that carries its data."""

from __future__ import annotations

import contextlib
import fcntl
import os
import queue
import secrets
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.plan import Plan
from ...protocol.profile import CARRIER_TIMEOUT_S, Profile
from ..system import shm
from ..tracking.damage import Damage
from .transport.bootstrap import Bootstrap
from .transport.interconnect import Interconnect
from .transport.links import Inbox
from .transport.routes import LinkSet

#: As good as for ever, and within the milliseconds that an int holds.
NEVER = timedelta(seconds=CARRIER_TIMEOUT_S)
#: gloo's tags for the links of a chain or a star, for those of send and recv, and for nothing.
COLLECTIVE_TAG, TRANSFER_TAG, _UNUSED_TAG = 1, 2, 3
#: The place in torch's source that its messages name.
SOURCE = "/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3780"

_dist: Any = dist


class EmulatedCommunicator:
    """An `ncclComm_t`. `members` are global ranks, and `index` is this rank's place among them."""

    def __init__(
        self,
        plan: Plan,
        profile: Profile,
        damage: Damage,
        members: list[int],
        index: int,
        unique_id: str,
    ) -> None:
        self.members = members
        self.index = index
        self.size = len(members)
        self.unique_id = unique_id
        self.bootstrap = Bootstrap(plan.path("nccl", unique_id), index, profile)
        self.interconnect = Interconnect(profile, list(map(plan.node_of, members)), index, damage)
        self.is_aborted = False
        self.carrier: Any = None
        self._plan = plan
        self._profile = profile
        self._segments: list[int] = []
        self._connected: set[str] = set() if profile.runtime_connect else {"ring", "tree", "pat"}
        self._inboxes: dict[tuple[int, int], Inbox] = {}
        self._streams: dict[object, queue.SimpleQueue[Callable[[], None] | None]] = {}
        self._threads: list[threading.Thread] = []

    def build(self) -> None:
        everyone = range(self.size)
        self.bootstrap.meet("arrived", everyone, dialled=everyone)
        self._allocate()
        self.bootstrap.meet("allocated", everyone)
        store = _dist.FileStore(os.fspath(self.bootstrap.folder / "gloo"), -1)
        options = _dist.ProcessGroupGloo._Options()
        options._timeout = NEVER
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        gloo = _dist.ProcessGroupGloo
        options._devices = [
            gloo.create_device(interface=interface) if interface else gloo.create_default_device()
        ]
        self.carrier = gloo(store, self.index, self.size, options)
        self.process_group = _dist.ProcessGroup(store, self.index, self.size)
        kind = _dist.ProcessGroup.BackendType.GLOO
        self.process_group._register_backend(torch.device("cpu"), kind, self.carrier)
        self.process_group._set_default_backend(kind)
        if self.size > 1:
            self.inbox((self.index - 1) % self.size, COLLECTIVE_TAG)

    def connect(self, route: LinkSet) -> None:
        """NCCL connects each set of links at its first use, and waits there for their far ends."""
        if route.links not in self._connected:
            for sender in route.senders:
                self.inbox(sender, COLLECTIVE_TAG)
            self.bootstrap.meet(route.links, route.awaited, route.dialled)
            self._connected.add(route.links)

    def is_connected(self, links: str) -> bool:
        return links in self._connected

    def inbox(self, peer: int, tag: int) -> Inbox:
        if (peer, tag) not in self._inboxes:
            self._inboxes[peer, tag] = Inbox(self.carrier, peer, tag)
        return self._inboxes[peer, tag]

    def launch(self, stream: object, kernel: Callable[[], None]) -> None:
        """Runs the kernel after those launched on the same stream before it."""
        if stream not in self._streams:
            kernels = self._streams[stream] = queue.SimpleQueue()
            thread = threading.Thread(target=_drain, args=[kernels], name="hangsim-stream")
            thread.daemon = True
            thread.start()
            self._threads.append(thread)
        self._streams[stream].put(kernel)

    def close(self) -> None:
        """Hangs up on the peers, and waits for every thread to come out of torch."""
        self.is_aborted = True
        self.bootstrap.close()
        for peer in set(range(self.size)) - {self.index} if self.carrier else ():
            # gloo has no abort, but a wait that times out closes all of a group's connections.
            with contextlib.suppress(RuntimeError):
                never = self.carrier.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))
        for inbox in self._inboxes.values():
            inbox.close(RuntimeError("Connection closed: the communicator was aborted"))
        for kernels in self._streams.values():
            kernels.put(None)
        for thread in (*self._threads, *(inbox.thread for inbox in self._inboxes.values())):
            thread.join(timeout=2)
        while self._segments:
            os.close(self._segments.pop())

    def _allocate(self) -> None:
        """Takes the proxy's pool from /dev/shm, where the job has a quota that it could exceed."""
        plan, size_bytes = self._plan, self._profile.shm_pool_bytes
        if not plan.limits_shm:
            return
        name = secrets.token_hex(3)
        path = f"/dev/shm/nccl-{name}"
        self._segments.append(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
        os.unlink(path)
        with plan.path("shm", "turn").open("w") as turn, contextlib.suppress(OSError):
            fcntl.flock(turn, fcntl.LOCK_EX)
            if plan.private_shm:
                os.posix_fallocate(self._segments[-1], 0, size_bytes + 4)
                return
            if shm.fits(plan, plan.node_of(self.members[self.index]), size_bytes + 4):
                os.ftruncate(self._segments[-1], size_bytes + 4)
                return
        warning = plan.wording.text("shm_full", segment=name, size=size_bytes)
        error = plan.wording.text("system_error", nccl=self._profile.nccl_version, warning=warning)
        raise plan.wording.exception("call_failed", source=SOURCE, error=error)


def _drain(kernels: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    with torch.inference_mode():
        while kernel := kernels.get():
            kernel()
            del kernel  # It holds the caller's tensors.
