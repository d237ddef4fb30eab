"""Notes how a process's children end, and which of them it signals.

Only a parent learns an exit status, and a rank's parent is a launcher that hangsim did not write.
This is all that the agent does in a launcher, and it changes nothing there.
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any

from ...protocol.plan import Plan
from ...protocol.record import JournalWriter
from ..system.patching import Original, after_import, wrap

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Witness:
    """Wraps `waitpid` and `kill` in a launcher, and records what they do to ranks."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._journal: JournalWriter | None = None

    def install(self) -> None:
        wrap(os, "waitpid", self._waitpid)
        # subprocess may have taken its own reference to waitpid already.
        after_import(
            "subprocess", lambda module: wrap(module.Popen, "_handle_exitstatus", self._popen)
        )
        wrap(os, "kill", self._kill)
        wrap(os, "killpg", self._kill)

    def _waitpid(self, waitpid: Original, *args: Any) -> Any:
        pid, status = waitpid(*args)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            self._note("reaped", pid, code=os.waitstatus_to_exitcode(status), by_launcher=True)
        return pid, status

    def _popen(self, handle: Original, child: Any, *args: Any, **kwargs: Any) -> None:
        handle(child, *args, **kwargs)
        self._note("reaped", child.pid, code=child.returncode, by_launcher=True)

    def _kill(self, kill: Original, pid: int, number: int) -> None:
        if number in _ENDING_SIGNALS and pid != os.getpid():
            self._note("signalled", abs(pid), signal=int(number))
        kill(pid, number)

    def _note(self, event: str, pid: int, **fields: int) -> None:
        plan = self.plan
        # A failure here, at interpreter shutdown for one, must not become the launcher's.
        with contextlib.suppress(Exception):
            if plan and os.path.exists(f"{plan.run_dir}/ranks/{plan.host}-{pid}.jsonl"):
                if self._journal is None:
                    self._journal = JournalWriter(
                        plan.path("hosts", f"{plan.host}-{os.getpid()}.jsonl")
                    )
                self._journal.write(event, host=plan.host, pid=pid, **fields)
