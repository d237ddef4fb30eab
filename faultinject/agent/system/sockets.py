"""Breaks a process's own connections to a port, which takes no namespace and no privilege."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time

_held: list[socket.socket] = []


def closed_port() -> int:
    """A port on which connections are refused for as long as this process lives."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    _held.append(holder)
    return int(holder.getsockname()[1])


def shut(port: int | None) -> None:
    """None is every port."""
    for connection in _connections_to(port).values():
        with connection, contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def stall(port: int, duration_s: float | None) -> None:
    """Puts a relay into each connection, which passes nothing on until the time is over."""
    for fd, far in _connections_to(port).items():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with socket.create_connection(listener.getsockname(), timeout=None) as substitute:
                os.dup2(substitute.fileno(), fd, inheritable=False)
            near, _ = listener.accept()
        near.settimeout(None)
        _held.extend((near, far))
        for ends in ((near, far), (far, near)) if duration_s is not None else ():
            threading.Thread(
                target=_relay, args=(*ends, duration_s), name="hangsim-relay", daemon=True
            ).start()


def _relay(source: socket.socket, target: socket.socket, after_s: float) -> None:
    time.sleep(after_s)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _connections_to(port: int | None) -> dict[int, socket.socket]:
    """Duplicates of the TCP sockets whose far end is the port, by their own descriptors."""
    found: dict[int, socket.socket] = {}
    for fd in [int(name) for name in os.listdir("/proc/self/fd")]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_kept:
            is_duplicate = fd in (each.fileno() for each in found.values())
            if not is_duplicate and os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                connection = unless_kept.enter_context(socket.socket(fileno=os.dup(fd)))
                if connection.family != socket.AF_UNIX and port in (
                    connection.getpeername()[1],
                    None,
                ):
                    found[fd] = connection
                    unless_kept.pop_all()
    return found
