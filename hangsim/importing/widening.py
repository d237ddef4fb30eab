"""Fits a recording's program to the real cluster."""

import json
import re
from typing import Any

from hangsim.scenarios import Family, RankSet, Scenario, format_duration, walk
from hangsim.scenarios.errors import Path
from hangsim.scenarios.files.document import Document
from hangsim.scenarios.pytorch.versions import facts
from hangsim.scenarios.steps import Transfer

from .findings import Findings

Steps = list[dict[str, Any]]

_KEPT = ("recorded", "guessed", "seed", "monitors", "failures", "parallel", "groups", "program")
_STAGES = "stages"
_PLAIN = r"true|false|0|[1-9][0-9]{0,14}"


def adopt_settings(recording: Scenario, document: Document, findings: Findings) -> None:
    """What the script does is the recording's to say; how it is launched is not."""
    stack, source = recording.stack, document.source

    def keep(key: str, value: object) -> None:
        findings.default(key, value, f"{document.place(tuple(key.split('.')))}, as recorded")

    # A script that finds no GPU mostly falls back to gloo.
    moves_to_gpus = stack.transport == "gloo" and "gpus_per_node" in findings
    if moves_to_gpus:
        findings.guess("stack.backend", "nccl", f"{source} ran on gloo, but this cluster has GPUs")
    else:
        keep("stack.backend", stack.backend)
    findings.guess("stack.torch", stack.torch, f"the release that {source} ran on")
    for name in ("framework", "eager_init", "keys_per_attempt"):
        if value := getattr(stack, name):
            keep(f"stack.{name}", value)
    for name, text in stack.env.items():
        keep(f"stack.env.{name}", text)
    for name in ("process_group", "store"):
        value_s = getattr(recording.timeouts, name)
        was_default = moves_to_gpus and value_s == facts(stack.torch).gloo_timeout_s
        if value_s and not was_default:
            keep(f"timeouts.{name}", value_s)


def widened(
    recording: Scenario, document: Document, world_size: int, findings: Findings
) -> dict[str, Any]:
    """The recording's own sections, at the new size.

    Rank 0 stays rank 0, and all the others become all the others. A pipeline keeps its depth, and
    the cluster is filled with copies of it.
    """
    sections = {key: _typed(document.data.get(key), key) for key in _KEPT}
    if world_size == recording.world_size:
        return sections
    for name, spec in recording.groups.items():
        if isinstance(spec, RankSet):
            findings.note(document.place(("groups", name)), f"{name} keeps its {spec.label}.")
    widener = _Widener(recording, document, world_size, findings)
    if widener.is_copied:
        copies = f"{world_size // recording.world_size} copies of its {recording.world_size} ranks"
        findings.note(document.source, f"its sends and receives are repeated in {copies}.")
        sections["groups"] = (sections["groups"] or {}) | widener.pinned_groups()
    return sections | {"program": widener.steps(sections["program"], ("program",))}


class _Widener:
    """Rewrites a recording's steps as its file has them, so that they read as before."""

    def __init__(
        self, recording: Scenario, document: Document, world_size: int, findings: Findings
    ) -> None:
        self._recording = recording
        self._document = document
        self._world_size = world_size
        self._findings = findings
        steps = (step for _, step in walk(recording.program))
        self._carriers = dict.fromkeys(step.group for step in steps if isinstance(step, Transfer))
        self.is_copied = bool(self._carriers) and world_size % recording.world_size == 0
        self._has_stood_still = False

    def pinned_groups(self) -> dict[str, Any]:
        """Those that carry sends, and would otherwise grow with the world."""
        pinned: dict[str, Any] = {}
        for name in self._carriers:
            if name is None:
                pinned[_STAGES] = {"size": self._recording.world_size}
            elif isinstance(spec := self._recording.groups.get(name), Family):
                pinned[name] = {"size": self._recording.layout(name).size, "stride": spec.stride}
        return pinned

    def steps(self, steps: Steps, path: Path) -> Steps:
        moves_sends = self.is_copied and None in self._carriers
        found = []
        for index, (step, following) in enumerate(zip(steps, [*steps[1:], {}], strict=True)):
            if body := step.get("body"):
                step = step | {"body": self.steps(body, (*path, index, "body"))}
            if step.get("ranks") is not None:
                is_a_stages = "peer" in step or (step["op"] == "work" and "peer" in following)
                step = step | {"ranks": self._ranks(step["ranks"], is_a_stages, (*path, index))}
            on_world = moves_sends and step.get("group") is None
            found.append(step | {"group": _STAGES} if on_world and "peer" in step else step)
            if on_world and step["op"] == "init":
                timeout = format_duration(self._findings.get("timeouts.process_group"))
                found.append({"op": "new_group", "group": _STAGES, "timeout": timeout})
            elif on_world and step["op"] == "set_timeout":
                found.append(step | {"group": _STAGES})
        return found

    def _ranks(self, given: object, is_a_stages: bool, path: Path) -> object:
        ranks, world, first = RankSet.parse(given), self._recording.world, RankSet([0])
        if not is_a_stages and ranks == first:
            return given
        if not is_a_stages and ranks in (world - first, world) and self._world_size > 1:
            return str(RankSet(range(ranks.first, self._world_size)))
        if self.is_copied:
            last = self._world_size - len(world)
            return ",".join(f"{rank}-{last + rank}:{len(world)}" for rank in ranks)
        if not self._has_stood_still:
            self._has_stood_still = True
            place = self._document.place(path)
            self._findings.note(place, "steps like this one keep their recorded ranks.")
        return given


def _typed(value: Any, key: str) -> Any:
    """A document's scalars are all text, which would be written back in quotes."""
    if isinstance(value, dict):
        return {name: _typed(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, key) for each in value]
    is_plain = key not in ("name", "key", "group") and re.fullmatch(_PLAIN, str(value))
    return json.loads(value) if is_plain else value
