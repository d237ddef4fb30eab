"""Drops or throttles the packets of chosen processes, in a network namespace of the job's own.

All ranks share one loopback device there, so `tc` tells them apart by the ports of their sockets.
"""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil

from . import linux

#: A filter: the source port and the destination port. No source means any new connection.
Match = tuple[int | None, int]
#: Where TCP's flags are in a packet, by protocol and by tc's word for the protocol.
_FLAGS_OFFSET = {("ip", "ip"): 33, ("ipv6", "ip6"): 53}
#: A full queue would tell TCP of each drop, and it then gives up within seconds.
_SILENT_DROP = "blackhole"
#: Listing sockets takes milliseconds, and the keeper has ranks to answer.
_REFRESH_S = 0.1
_QUEUE = "pfifo limit 9999"


class NetworkError(Exception):
    """A tool is missing or was refused. The text says which."""


@dataclass
class _Cut:
    """One fault's hold on the network."""

    number: int
    is_drop: bool
    #: Only connections to this port are affected; None is all. 0 is a port not known yet.
    port: int | None
    heals_at: float | None
    pids: set[int] = field(default_factory=set)
    matches: set[Match] | None = None
    priority: int = 0

    @property
    def address(self) -> str:
        """Leads to loopback through the cut, for a rank that has yet to connect to the store."""
        return f"127.66.{self.number // 250}.{self.number % 250 + 1}"


class PrivateNetwork:
    """The job's network. Only to be made inside private network and hostname namespaces."""

    def __init__(self) -> None:
        linux.raise_loopback()
        # The host's own name may lead to an address that does not exist in here.
        socket.sethostname("localhost")
        _tc("qdisc add dev lo root handle 1: htb")
        self._cuts: dict[int, _Cut] = {}
        self._refreshed = 0.0
        self._numbers = itertools.count(1)
        self._priorities = itertools.cycle(range(2, 60_000, 2))

    def cut(
        self, pid: int, index: int, duration_s: float | None, bytes_per_s: float, port: int | None
    ) -> str:
        """Ranks that one fault strikes still reach each other, as those of one node would."""
        if index not in self._cuts:
            cut = _Cut(next(self._numbers), not bytes_per_s, port, None)
            rate = f"{max(round(bytes_per_s * 8), 8000)}bit" if bytes_per_s else "100gbit"
            name = f"1:{cut.number:x}"
            _tc(
                f"class add dev lo parent 1: classid {name} htb rate {rate} quantum 65536",
                f"qdisc add dev lo parent {name} {_SILENT_DROP if cut.is_drop else _QUEUE}",
            )
            self._cuts[index] = cut
        cut = self._cuts[index]
        cut.pids.add(pid)
        cut.heals_at = None if duration_s is None else time.monotonic() + duration_s
        self._follow(cut)
        return cut.address

    def refresh(self) -> None:
        """Heals the cuts that are due, and extends the others to new connections."""
        if time.monotonic() < self._refreshed + _REFRESH_S:
            return
        self._refreshed = time.monotonic()
        for index, cut in list(self._cuts.items()):
            if cut.heals_at is not None and time.monotonic() >= cut.heals_at:
                _tc(*_removal(self._cuts.pop(index)))
            else:
                self._follow(cut)

    def reset(self, pid: int, port: int) -> None:
        """Destroys the server's end of the process's connections, as the server's death would."""
        for own, other in _ports({pid}):
            if other == port:
                _run("ss", "-K", "-t", f"sport = :{port} and dport = :{own}")
        if any(other == port for _, other in _ports({pid})):
            raise NetworkError("this kernel does not let `ss` destroy sockets")

    def _follow(self, cut: _Cut) -> None:
        ends = set(_ports(cut.pids))
        matches: set[Match] = set()
        for own, other in ends:
            if other is None:
                matches |= {(None, own)} if cut.is_drop and cut.port is None else set()
            elif cut.port == other or (cut.port is None and (other, own) not in ends):
                matches |= {(own, other), (other, own)}
        if matches == cut.matches:
            return
        # The new filters go in before the old ones come out, so no packet slips through.
        removal = list(_removal(cut))
        cut.matches, cut.priority = matches, next(self._priorities)
        _tc(*_filters(cut, matches), *removal)


def _ports(pids: set[int]) -> Iterator[tuple[int, int | None]]:
    """Each TCP socket's own port and its peer's; a listener has no peer."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for connection in psutil.Process(pid).net_connections("tcp"):
                if connection.laddr:
                    yield connection.laddr.port, connection.raddr.port if connection.raddr else None


def _filters(cut: _Cut, matches: set[Match]) -> Iterator[str]:
    for offset, ((protocol, word), flags) in enumerate(_FLAGS_OFFSET.items()):
        start = f"filter add dev lo parent 1: prio {cut.priority + offset} protocol {protocol} u32"
        end = f"flowid 1:{cut.number:x}"
        address = cut.address if protocol == "ip" else f"::ffff:{cut.address}"
        yield f"{start} match {word} dst {address} {end}"
        for source, destination in matches:
            is_syn = f"u8 0x02 0x12 at {flags}"
            origin = is_syn if source is None else f"{word} sport {source} 0xffff"
            yield f"{start} match {origin} match {word} dport {destination} 0xffff {end}"


def _removal(cut: _Cut) -> Iterator[str]:
    if cut.matches is not None:
        for offset in range(len(_FLAGS_OFFSET)):
            yield f"filter del dev lo parent 1: prio {cut.priority + offset}"


def _tc(*commands: str) -> None:
    _run("tc", "-batch", "-", script="\n".join(commands) + "\n")


def _run(tool: str, *arguments: str, script: str = "") -> None:
    # An ordinary user's PATH often lacks the sbin folders.
    path = shutil.which(tool, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise NetworkError(f"`{tool}` is not installed; it is in the package iproute2")
    done = subprocess.run(
        [path, *arguments],
        input=script,
        capture_output=True,
        text=True,
        # Without one, Python can use vfork, which matters in a keeper that has torch loaded.
        preexec_fn=linux.keep_network_rights if os.geteuid() else None,
    )
    if done.returncode:
        raise NetworkError(f"`{tool}` failed: {' '.join(done.stderr.split())}")
