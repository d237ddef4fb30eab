"""Follows a script's calls to a store, and steers the connection that init makes to it."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from datetime import timedelta
from typing import Any

from ..rank import Rank
from ..system.patching import Original, wrap

_OPS = {
    "get": "store_get",
    "wait": "store_get",
    "multi_get": "store_get",
    "barrier": "store_get",
    "queue_pop": "store_get",
    "set": "store_set",
    "add": "store_set",
    "append": "store_set",
    "compare_set": "store_set",
    "multi_set": "store_set",
    "queue_push": "store_set",
}


def follow_calls(c10d: Any) -> None:
    for method, op in _OPS.items():
        if hasattr(c10d.Store, method):
            wrap(c10d.Store, method, functools.partial(_call, op))


def steer_connection(rendezvous: Any) -> None:
    wrap(rendezvous, "_create_c10d_store", _connect)


def _call(op: str, original: Original, store: Any, *args: Any, **kwargs: Any) -> Any:
    rank = Rank.current
    if rank is None or not rank.calls.is_recording:
        return original(store, *args, **kwargs)
    if not rank.reach(op):
        return None
    if rank.plan.cap_s and rank.groups and op == "store_get":
        store.set_timeout(_capped(rank, store.timeout or timedelta(seconds=rank.plan.cap_s)))
        args = tuple(_capped(rank, each) for each in args)
        kwargs = {name: _capped(rank, each) for name, each in kwargs.items()}
    keys = args[0] if args else kwargs.get("key", "")
    key = keys if isinstance(keys, str) else ", ".join(map(str, keys))
    with rank.calls.span(op, f"{rank.calls.label}\t{key}"):
        return original(store, *args, **kwargs)


def _capped(rank: Rank, argument: Any) -> Any:
    return rank.timeouts.capped("store", argument) if isinstance(argument, timedelta) else argument


def _connect(original: Original, *args: Any, **kwargs: Any) -> Any:
    rank = Rank.current
    if rank is None:
        return original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if rank.damage.store_detour:
        arguments["hostname"], port = rank.damage.store_detour
        arguments["port"] = port or arguments["port"]
    has_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    rank.journal.write("store", hosts_store=rank.identity.number == 0 and not has_agents)
    store = original(**arguments)
    if rank.plan.prefixes_keys:
        count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return sys.modules["torch.distributed"].PrefixStore(f"/worker/attempt_{count}", store)
    if has_agents and rank.plan.scripted and rank.plan.backend == "gloo" and rank.identity.attempt:
        from .leftovers import with_old_addresses  # It imports torch.

        return with_old_addresses(store, rank.identity.number)
    return store
