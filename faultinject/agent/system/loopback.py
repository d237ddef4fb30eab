"""Keeps the stores of a job that lives on one machine out of the network's reach.

A TCPStore listens on every interface, whatever host it is given, and lets anyone read and write.
It takes a socket that is already bound, though.
"""

from __future__ import annotations

import socket
import sys
from typing import Any

from .patching import Original, wrap

_ADDRESS = "127.0.0.1"
#: Before this release, only the store's other server is known to take a socket.
_LIBUV_TAKES_A_SOCKET = (2, 8)
#: The parameters of TCPStore, in order. Python cannot read them off a class written in C++.
_PARAMETERS = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)


def confine_stores(dist: Any) -> None:
    if dist.is_available():
        wrap(dist.TCPStore, "__init__", _make_store)


def _release() -> Any:
    return sys.modules["torch"].torch_version.__version__


def _make_store(original: Original, store: Any, *args: Any, **kwargs: Any) -> Any:
    positional = dict(zip(_PARAMETERS, args, strict=False))
    given = positional | kwargs
    is_well_formed = len(given) == len(args) + len(kwargs)
    is_local_server = given.get("is_master") and given.get("host_name") in (_ADDRESS, "localhost")
    if not (is_well_formed and is_local_server and given.get("master_listen_fd") is None):
        return original(store, *args, **kwargs)
    signature = original.__doc__ or ""
    if "master_listen_fd" not in signature:
        return original(store, *args, **kwargs)
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((_ADDRESS, given.get("port")))
        except (OSError, OverflowError, TypeError):
            pass  # torch shares the server that this process has there, or says what is wrong.
        else:
            given |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
            if "use_libuv" in signature and _release() < _LIBUV_TAKES_A_SOCKET:
                given["use_libuv"] = False
    return original(store, **given)
