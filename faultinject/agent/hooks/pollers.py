"""Marks the loops in which torch only looks for a change, so that fast-forward can skip them."""

from __future__ import annotations

import time
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from ..system import clock
from ..system.patching import Original, after_import, wrap

#: torchrun's monitor, and the threads that copy its workers' logs for `--tee`.
_SLEEPERS = (
    "torch.distributed.elastic.agent.server.api",
    "torch.distributed.elastic.multiprocessing.tail_log",
)
_STORE_TIMEOUT_AT = 4
_DEFAULT_STORE_TIMEOUT = timedelta(minutes=5)


def install() -> None:
    for name in _SLEEPERS:
        after_import(name, _replace_sleep)
    after_import("torch.distributed", _follow_stores)
    after_import("torch.distributed.elastic.rendezvous.dynamic_rendezvous", _spare_heartbeats)


def _replace_sleep(module: Any) -> None:
    module.time = SimpleNamespace(**{**vars(time), "sleep": clock.pause})


def _spare_heartbeats(rendezvous: Any) -> None:
    """An agent's heartbeat, every 5 s, is for the other agents. One that can have none skips it."""
    wrap(rendezvous.DynamicRendezvousHandler, "_start_heartbeats", _unless_alone)
    wrap(rendezvous._BackendRendezvousStateHolder, "_sanitize", _unless_alone)


def _unless_alone(original: Original, owner: Any) -> None:
    if owner._settings.max_nodes > 1:
        original(owner)


def _follow_stores(dist: Any) -> None:
    if dist.is_available():
        wrap(dist.TCPStore, "__init__", _make_store)


def _make_store(original: Original, store: Any, *args: Any, **kwargs: Any) -> Any:
    """Its host counts the clients every 10 ms, until its timeout."""
    timeout = next(iter(args[_STORE_TIMEOUT_AT:]), kwargs.get("timeout", _DEFAULT_STORE_TIMEOUT))
    timeout_s = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
    with clock.watching(until=time.monotonic() + timeout_s):
        return original(store, *args, **kwargs)
