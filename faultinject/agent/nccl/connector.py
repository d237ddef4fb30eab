"""Builds communicators and connects their links: the waits that NCCL's watchdog does not see."""

from __future__ import annotations

import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ...protocol.plan import Plan
from ...protocol.profile import Profile
from ..tracking.calls import CallTracker
from ..tracking.damage import Damage
from .communicator import SOURCE, EmulatedCommunicator
from .group import OWN, EmulatedGroup
from .transport.bootstrap import Expired, Refused
from .transport.routes import LinkSet


class Connector:
    """ProcessGroupNCCL's `initNCCLComm`: an id through the store, and then NCCL's own set-up."""

    def __init__(
        self,
        plan: Plan,
        profile: Profile,
        calls: CallTracker,
        damage: Damage,
        *,
        is_restarted: bool = False,
    ) -> None:
        self._is_restarted = is_restarted
        #: Whether the rank is inside one of NCCL's blocking calls.
        self.is_blocked = False
        self._plan = plan
        self._profile = profile
        self._calls = calls
        self._damage = damage
        self._splits = 0

    def communicator(
        self, group: EmulatedGroup, pair: list[int] | None = None
    ) -> EmulatedCommunicator:
        """The group's own, or that of two of its members. It is built at its first use."""
        key = OWN if pair is None else "{}:{}".format(*pair)
        if key in group.communicators:
            return group.communicators[key]
        members = group.members if pair is None else [group.members[each] for each in pair]
        index = group.index if pair is None else pair.index(group.index)
        with self._calls.unrecorded():
            if index == 0:
                unique_id = self._publish_id(group, key)
            else:
                unique_id = self._fetch_id(group, key, index)
        return self._build(group, key, members, index, unique_id)

    def split(self, world: EmulatedGroup, group: EmulatedGroup | None) -> None:
        """`ncclCommSplit`, in which those take part too that are not in the new group."""
        parent = world.communicators[OWN]
        self._splits += 1
        self.connect(parent, LinkSet(f"split{self._splits}", range(parent.size), ()))
        if group:
            unique_id = f"{parent.unique_id}-{self._splits}"
            self._build(group, OWN, group.members, group.index, unique_id)

    def connect(self, communicator: EmulatedCommunicator, route: LinkSet) -> None:
        if not communicator.is_connected(route.links):
            self._block(lambda: communicator.connect(route))

    def _publish_id(self, group: EmulatedGroup, key: str) -> str:
        """Real processes start seconds apart, so only a good head start replaces an old id."""
        if self._is_restarted and group.store.check([key]):
            time.sleep(self._profile.head_start_s)
        group.store.set(key, unique_id := secrets.token_hex(8))
        return unique_id

    def _fetch_id(self, group: EmulatedGroup, key: str, index: int) -> str:
        """The one wait of a communicator's making that has a timeout, and it is the store's."""
        wording = self._plan.wording
        try:
            return str(group.store.get(key).decode())
        except RuntimeError as error:
            said = str(error).partition("\n")[0]
        if expired := re.match(r"wait timeout after (\d+)ms, keys: (.*)", said):
            said = wording.text("store_timeout", timeout_ms=expired[1], keys=expired[2])
        elif "got 0 bytes" in said:
            said = wording.text("store_closed")
        raise wording.exception("id_fetch", rank=index, key=key, error=said)

    def _build(
        self, group: EmulatedGroup, key: str, members: list[int], index: int, unique_id: str
    ) -> EmulatedCommunicator:
        communicator = EmulatedCommunicator(
            self._plan, self._profile, self._damage, members, index, unique_id
        )
        group.communicators[key] = communicator
        try:
            self._block(communicator.build)
        except Exception:
            group.communicators.pop(key).close()
            raise
        return communicator

    def _block(self, inside_nccl: Callable[[], None]) -> None:
        """Waits as a call into NCCL does: in C++, where no signal handler of the script's runs."""
        done: Any = torch.futures.Future()

        def run() -> None:
            try:
                inside_nccl()
            except Exception as error:
                done.set_result(error)
            else:
                done.set_result(None)

        thread = threading.Thread(target=run, name="hangsim-bootstrap", daemon=True)
        thread.start()
        self.is_blocked = True
        with self._calls.park():
            error = done.wait()
        self.is_blocked = False
        thread.join()
        wording = self._plan.wording
        if isinstance(error, Expired):
            raise wording.exception("nonblocking_timeout", source=SOURCE)
        if isinstance(error, Refused):
            warning = wording.text("socket_refused", address="localhost<0>")
            result, version = self._profile.refusal_result, self._profile.nccl_version
            text = wording.text(result, nccl=version, warning=warning)
            raise wording.exception("call_failed", source=SOURCE, error=text)
        if error is not None:
            raise error
