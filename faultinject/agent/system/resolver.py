"""Keeps a job that lives on loopback from waiting for a name server.

For its messages, torch looks up the name of each end of every connection to the store. The address
is `::ffff:127.0.0.1`, which hosts files do not list, so the question goes to DNS. The store's only
thread asks it too: one lost packet stops the store for 5 s, and every shorter timeout expires.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_is_without_dns = False


def needs_no_names(init_arguments: Mapping[str, Any]) -> bool:
    """Whether the store and the backends of this `init_process_group` are all on loopback."""
    return (
        init_arguments.get("store") is None
        and init_arguments.get("init_method") in (None, "env://")
        and os.environ.get("MASTER_ADDR") == "127.0.0.1"
        and os.environ.get("GLOO_SOCKET_IFNAME") == os.environ.get("NCCL_SOCKET_IFNAME") == "lo"
    )


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Meanwhile, this process knows only the hosts file's names. Programs it starts know all."""
    global _is_without_dns
    configure = getattr(ctypes.CDLL(None), "__nss_configure_lookup", None)
    if configure is None or _is_without_dns:
        yield
        return
    usual = _usual_sources()
    _is_without_dns = True
    configure(b"hosts", b"files")
    try:
        yield
    finally:
        configure(b"hosts", usual)
        _is_without_dns = False


def _usual_sources() -> bytes:
    try:
        settings = Path("/etc/nsswitch.conf").read_bytes()
    except OSError:
        settings = b""
    listed = re.findall(rb"^[ \t]*hosts[ \t]*:[ \t]*([^#\s][^#\n]*)", settings, re.MULTILINE)
    return listed[-1] if listed else b"files dns"
