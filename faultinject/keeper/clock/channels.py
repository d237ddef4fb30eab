"""Tells the sockets, pipes and locks that join a job's own processes from those that lead out."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from .sockets import Endpoint, SocketTable, TcpSocket

#: How long a connection must have been still before nothing more is expected of it, if its other
#: end is not the job's, or is not reading.
_STILL_S = 1.0
_EPOLL_ENTRY = re.compile(rb"^tfd: *(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
#: What only the job itself makes ready.
_PRIVATE = ("[eventfd]", "[signalfd]", "[pidfd]", "inotify")
_BOTH_ENDS = stat.S_IRUSR | stat.S_IWUSR


class Channels:
    """The descriptors of a job. Those of its keeper count as the job's."""

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._table = SocketTable()
        self._tcp: dict[tuple[Endpoint, Endpoint], TcpSocket] = {}
        #: Both ends of the job's connections, and how many had been made when they were listed.
        self._connected: list[TcpSocket] = []
        self._made = -1
        #: For each socket and pipe by inode, whether the job can read it, write it, or both.
        self._modes: dict[int, int] = {}
        #: The inodes of which it is known that both ends are the job's.
        self._inner: set[int] = set()
        #: When each socket's counts last changed, and to what.
        self._moved: dict[tuple[Endpoint, Endpoint], tuple[tuple[int, int], float]] = {}

    def traffic(self) -> str | None:
        """What is on its way over TCP, if anything."""
        table = self._table
        made = table.connections_made()
        if made != self._made or not all(map(table.is_unchanged, self._connected)):
            self._made = made
            self._list_sockets()
        for each in self._connected:
            peer = self._tcp.get((each.other, each.own))
            if each.is_connecting:
                return f"connecting to {each.other_name}"
            if peer and self._is_inner(each) and self._is_inner(peer):
                if each.is_ahead_of(peer) and not (peer.unread and self._is_still(each)):
                    return "sending"
            elif self._is_ours(each) and each.can_receive and not self._is_still(each):
                return f"talking to {each.other_name}"
        return None

    def way_out(self, pid: int, fd: int) -> str | None:
        """What the descriptor leads to, if something outside the job can make it ready."""
        path = f"/proc/{pid}/fd/{fd}"
        found = os.stat(path)
        is_socket, is_pipe = stat.S_ISSOCK(found.st_mode), stat.S_ISFIFO(found.st_mode)
        if is_socket or is_pipe:
            if found.st_ino in self._inner:
                return None
            self._list_sockets()
            self._list_descriptors()
            outer = self._socket(found.st_ino) if is_socket else self._pipe(found.st_ino)
            if outer is None:
                self._inner.add(found.st_ino)
            return outer
        target = os.readlink(path)
        if target == "anon_inode:[eventpoll]":
            with open(f"/proc/{pid}/fdinfo/{fd}", "rb", buffering=0) as file:
                entries = _EPOLL_ENTRY.findall(file.read())
            unknown = (int(fd) for fd, inode in entries if int(inode, 16) not in self._inner)
            return next(filter(None, (self.way_out(pid, each) for each in unknown)), None)
        return None if target.removeprefix("anon_inode:") in _PRIVATE else target

    def outer_lock(self, pid: int, fd: int) -> str | None:
        """The file, unless all who have locked it are the job's."""
        path = f"/proc/{pid}/fd/{fd}"
        holder = rf"^\d+: \w+ +\w+ +\w+ +(-?\d+) \w+:\w+:{os.stat(path).st_ino} "
        holders = set(map(int, re.findall(holder, Path("/proc/locks").read_text(), re.MULTILINE)))
        is_inner = holders and holders <= set(self._pids())
        return None if is_inner else f"a lock on {os.readlink(path)}"

    def _pipe(self, inode: int) -> str | None:
        return None if self._modes.get(inode) == _BOTH_ENDS else "a pipe"

    def _socket(self, inode: int) -> str | None:
        for each in self._tcp.values():
            if each.inode == inode:
                peer = self._tcp.get((each.other, each.own))
                is_inner = each.is_listening or (peer and self._is_inner(peer))
                return None if is_inner else each.other_name
        other = self._table.unix_peers().get(inode)
        return None if other == 0 or self._modes.get(other or 0) else "a socket"

    def _is_ours(self, each: TcpSocket) -> bool:
        return bool(self._modes.get(each.inode))

    def _is_inner(self, each: TcpSocket) -> bool:
        """An end that no process has is closed, or else belongs to whoever listens on its port."""
        if each.inode:
            return self._is_ours(each)
        listeners = (it for it in self._tcp.values() if it.is_listening and it.port == each.port)
        return all(map(self._is_ours, listeners))

    def _is_still(self, each: TcpSocket) -> bool:
        ends, counts = (each.own, each.other), (each.sent, each.received)
        if ends not in self._moved or self._moved[ends][0] != counts:
            self._moved[ends] = counts, time.monotonic()
        return time.monotonic() > self._moved[ends][1] + _STILL_S

    def _list_sockets(self) -> None:
        self._tcp = tcp = self._table.tcp()
        if any(each.inode not in self._modes for each in tcp.values()):
            self._list_descriptors()
        self._connected = [
            each
            for (own, other), each in tcp.items()
            if not each.is_listening
            and (self._is_ours(each) or self._is_ours(tcp.get((other, own), each)))
        ]

    def _list_descriptors(self) -> None:
        self._modes = modes = {each.inode: 0 for each in self._tcp.values()}
        for pid in (os.getpid(), *self._pids()):
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
                for entry in entries:
                    with contextlib.suppress(OSError):
                        found = entry.stat()
                        if stat.S_ISSOCK(found.st_mode) or stat.S_ISFIFO(found.st_mode):
                            mode = entry.stat(follow_symlinks=False).st_mode & _BOTH_ENDS
                            modes[found.st_ino] = modes.get(found.st_ino, 0) | mode
