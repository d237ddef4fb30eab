"""Tells the survey what no trigger does: a job's imports, and how each optimizer step is set."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ...protocol.plan import Plan
from ..rank import Rank
from ..system.patching import after_import
from ..tracking.survey import survey


def install(plan: Plan) -> None:
    survey.folder = plan.survey
    if plan.survey:
        sys.meta_path.insert(0, _ImportWatcher())
        after_import("torch.optim.optimizer", lambda it: it.register_optimizer_step_pre_hook(_step))


class _ImportWatcher:
    """An entry of `sys.meta_path` that finds nothing. It notes each way into a package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importer = str(frame.f_globals.get("__name__")) if frame else ""
        if importer.partition(".")[0] != name.partition(".")[0]:
            survey.imports.append(name)


def _step(optimizer: Any, *_: Any) -> None:
    """A rate that is a tensor is left unread, since the host would wait for the GPU."""
    if Rank.current:
        rates = [group.get("lr") for group in optimizer.param_groups]
        rates = [each for each in rates if isinstance(each, float | int)]
        survey.write("setting", rates=rates, has_state=any(optimizer.state.values()))
