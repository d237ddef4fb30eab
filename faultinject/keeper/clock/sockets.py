"""Asks the kernel about the sockets of this network namespace, as `ss` does."""

import enum
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_BY_FAMILY, _ERROR, _DONE = 20, 2, 3
_ONE, _DUMP = 0x1, 0x301
_ANY_INTERFACE_AND_COOKIE = bytes(4) + b"\xff" * 8
_TCP_INFO, _UNIX_PEER = 2, 2
_SHOW_UNIX_PEER = 4
#: The timer of a sender whose receiver has no room.
_WINDOW_PROBE = 4
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"

_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
#: Of inet_diag_msg: family, state, timer, the two ports and addresses, bytes unread, and inode.
_INET = struct.Struct("BBBx2s2s16s16s16xI8xI")
#: Of tcp_info: bytes received, not sent yet, sent, and sent again.
_COUNTS = struct.Struct("128xQ8xI52xQQ")

#: An IPv6 address and a port, as they are sent.
Endpoint = bytes


class _Tcp(enum.IntEnum):
    """The states of a socket that matter here."""

    ESTABLISHED = 1
    SYN_SENT = 2
    FIN_WAIT1 = 4
    FIN_WAIT2 = 5
    TIME_WAIT = 6
    CLOSE_WAIT = 8
    LAST_ACK = 9
    LISTEN = 10
    CLOSING = 11


_STATES = 0xFFF & ~(1 << _Tcp.TIME_WAIT)


class TcpSocket(NamedTuple):
    """One end of a connection, or a listener."""

    #: 0 if no process has it: it is closed, or not yet accepted.
    inode: int
    state: int
    timer: int
    own: Endpoint
    other: Endpoint
    unread: int
    received: int
    unsent: int
    sent: int

    @property
    def is_listening(self) -> bool:
        return self.state == _Tcp.LISTEN

    @property
    def is_connecting(self) -> bool:
        return self.state == _Tcp.SYN_SENT

    @property
    def can_receive(self) -> bool:
        return self.state not in (_Tcp.CLOSE_WAIT, _Tcp.LAST_ACK, _Tcp.CLOSING)

    @property
    def port(self) -> bytes:
        return self.own[16:]

    @property
    def other_name(self) -> str:
        address, port = ipaddress.IPv6Address(self.other[:16]), self.other[16:]
        return f"{address.ipv4_mapped or f'[{address}]'}:{int.from_bytes(port, 'big')}"

    def is_ahead_of(self, peer: "TcpSocket") -> bool:
        """Whether bytes, or the news that it has closed, are on their way to the peer."""
        is_unheard = peer.state == _Tcp.FIN_WAIT2 and not peer.inode
        if is_unheard or (self.timer == _WINDOW_PROBE and peer.unread):
            return False
        is_closing = (
            self.state in (_Tcp.FIN_WAIT1, _Tcp.LAST_ACK, _Tcp.CLOSING)
            and peer.state == _Tcp.ESTABLISHED
        )
        return is_closing or self.sent + self.unsent > peer.received


class SocketTable:
    """The kernel's `sock_diag`."""

    def __init__(self) -> None:
        self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        self._counters = os.open("/proc/net/snmp", os.O_RDONLY)

    def tcp(self) -> dict[tuple[Endpoint, Endpoint], TcpSocket]:
        """By its own end and the other. The kernel goes through all of a large table for this."""
        requests = (
            struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, _TCP_INFO, _STATES)
            for family in (socket.AF_INET, socket.AF_INET6)
        )
        found = (_tcp_socket(message) for request in requests for message in self._dump(request))
        return {(each.own, each.other): each for each in found}

    def is_unchanged(self, known: TcpSocket) -> bool:
        """Asks for one end of a connection alone, which is quick."""
        own, other = known.own, known.other
        request = struct.pack("BBBxI", socket.AF_INET6, socket.IPPROTO_TCP, _TCP_INFO, _STATES)
        request += own[16:] + other[16:] + own[:16] + other[:16] + _ANY_INTERFACE_AND_COOKIE
        self._send(request, _ONE)
        reply = self._netlink.recv(1 << 12)
        is_there = _HEADER.unpack_from(reply)[1] == _BY_FAMILY
        return is_there and _tcp_socket(reply[_HEADER.size :]) == known

    def connections_made(self) -> int:
        """How many TCP connections have ever been opened in the namespace, from either end."""
        counts = os.pread(self._counters, 1 << 13, 0).rpartition(b"\nTcp:")[2].split(maxsplit=6)
        return int(counts[4]) + int(counts[5])

    def unix_peers(self) -> dict[int, int]:
        """The inode of each Unix socket's other end. 0 if it has none, or none that is accepted."""
        request = struct.pack("B3xIII8x", socket.AF_UNIX, 0xFFF, 0, _SHOW_UNIX_PEER)
        return {
            struct.unpack_from("4xI", message)[0]: struct.unpack(
                "I", _attribute(message, 16, _UNIX_PEER) or bytes(4)
            )[0]
            for message in self._dump(request)
        }

    def _send(self, request: bytes, flags: int) -> None:
        header = _HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, flags, 0, 0)
        self._netlink.send(header + request)

    def _dump(self, request: bytes) -> Iterator[bytes]:
        self._send(request, _DUMP)
        while True:
            data, at = self._netlink.recv(1 << 15), 0
            while at < len(data):
                size, kind, *_ = _HEADER.unpack_from(data, at)
                body = data[at + _HEADER.size : at + size]
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("i", body)[0]:
                        raise OSError(code, f"sock_diag: {os.strerror(code)}")
                    return
                yield body
                at += (size + 3) & ~3


def _tcp_socket(message: bytes) -> TcpSocket:
    family, state, timer, port, other_port, own, other, unread, inode = _INET.unpack_from(message)
    if family == socket.AF_INET:
        own, other = _IPV4_IN_IPV6 + own[:4], _IPV4_IN_IPV6 + other[:4]
    info = _attribute(message, _INET.size, _TCP_INFO) or bytes(_COUNTS.size)
    received, unsent, sent, resent = _COUNTS.unpack_from(info)
    counts = unread, received, unsent, sent - resent
    return TcpSocket(inode, state, timer, own + port, other + other_port, *counts)


def _attribute(message: bytes, at: int, wanted: int) -> bytes | None:
    while at < len(message):
        size, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == wanted:
            return message[at + _ATTRIBUTE.size : at + size]
        at += (size + 3) & ~3
    return None
