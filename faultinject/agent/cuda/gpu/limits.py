"""Stops the job at what cannot be faked. An exception would not do: the script might catch it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ....protocol.plan import Plan
from ....protocol.record import JournalWriter
from ...tracking import frames

_CANNOT = 3


class Limits:
    """Tells the supervisor where the fake has differed from a GPU, or cannot go on."""

    #: None in a fork server.
    plan: Plan | None = None
    #: Adds a sentence to the notes of the Run.
    note: Callable[[str], None] = staticmethod(lambda text: None)

    def refuse(self, call: str, origin: frames.Trail | None = None) -> NoReturn:
        if (plan := self.plan) is None:
            raise NotImplementedError(f"Fake GPUs cannot run {call}.")
        if plan.claim("refused"):
            said = {
                "call": call,
                "stack": frames.describe(origin or frames.trail(sys._getframe())),
                "stdlib": sysconfig.get_path("stdlib"),
                "package": os.fspath(Path(__file__).parents[3]),
            }
            draft = plan.refusal.with_suffix(".draft")
            draft.write_text(json.dumps(said))
            draft.replace(plan.refusal)
            journal = JournalWriter(plan.path("hosts", f"{plan.host}-refusal.jsonl"))
            journal.write("stopped", host=plan.host, reason="refusal")
        # Its exit would have the launcher end a peer that is still writing the above.
        while not plan.refusal.exists():
            os.sched_yield()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(_CANNOT)

    def refusing(self, call: str) -> Callable[..., NoReturn]:
        def refused(*_: Any, **__: Any) -> NoReturn:
            self.refuse(call)

        return refused


limits = Limits()
