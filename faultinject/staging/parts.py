"""Writes out each real rank's part of a scenario, for the agent's player."""

import json
from collections.abc import Sequence
from typing import Any

from hangsim.scenarios import Settings, Step, matches, walk
from hangsim.scenarios.checks import strikes_teardown
from hangsim.scenarios.pytorch.schedules import passes
from hangsim.scenarios.steps import (
    DTYPE_BYTES,
    Checkpoint,
    Collective,
    Communication,
    Init,
    Loop,
    MonitoredBarrier,
    NewGroup,
    Pipeline,
    Rooted,
    SetTimeout,
    StoreCall,
    Transfer,
    Work,
    has_random_durations,
    repeats_after_restart,
)

from .shrinking import Shrunk, meets_late, random_durations


def cue(index: int) -> str:
    """What the player says before each step that counts towards the fault of this index."""
    return f"fault {index}"


class Parts:
    """A scenario's program as each real rank is to run it, with every value resolved."""

    def __init__(self, shrunk: Shrunk) -> None:
        self._shrunk = shrunk
        self._scenario = scenario = shrunk.scenario
        self._settings = Settings(scenario.stack, scenario.timeouts)
        self._real = {rank: real for real, rank in enumerate(shrunk.kept)}
        self._steps = dict(walk(scenario.program))
        self._numbers = {path: number for number, path in enumerate(self._steps)}
        self._durations = (
            dict(random_durations(scenario, shrunk.kept))
            if has_random_durations(scenario.program)
            else {}
        )

    def files(self) -> dict[str, bytes]:
        stack = self._scenario.stack
        return {
            f"parts/{real}.json": json.dumps(
                {
                    "backend": stack.backend,
                    "eager_init": stack.eager_init,
                    "restarts_together": self._settings.restart.together,
                    "teardown_cues": [
                        cue(index)
                        for index, fault in enumerate(self._scenario.faults)
                        if strikes_teardown(fault, self._scenario)
                    ],
                    "steps": self._body(self._scenario.program, ("program",), rank),
                }
            ).encode()
            for rank, real in self._real.items()
        }

    def setters(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for step in self._steps.values():
            if isinstance(step, StoreCall) and step.op == "store_set":
                found.setdefault(step.key, []).extend(self.real(self._scenario.ranks_of(step)))
        return found

    def real(self, ranks: Any) -> list[int]:
        """The real numbers of those among the scenario's ranks that are played."""
        return [real for rank, real in self._real.items() if rank in ranks]

    def _body(self, steps: Sequence[Step], path: tuple[Any, ...], rank: int) -> list[Any]:
        written = []
        for index, step in enumerate(steps):
            if rank in self._scenario.ranks_of(step):
                fields = self._fields(step, (*path, index), rank)
                if fields is not None:
                    common = {"op": step.op, "label": step.label, "group": step.group}
                    # A loop is entered again, since the checkpoint may be inside it.
                    repeats = isinstance(step, Loop) or repeats_after_restart(step)
                    fields["repeats_after_restart"] = repeats
                    written.append({"index": index, "cues": self._cues(step), **common, **fields})
        return written

    def _cues(self, step: Step) -> list[str]:
        stands_in = step.op == "init" and not meets_late(self._scenario)
        return [
            cue(index)
            for index, fault in enumerate(self._scenario.faults)
            if matches(fault, step) or (stands_in and fault.at_op == "rendezvous")
        ]

    def _fields(self, step: Step, path: tuple[Any, ...], rank: int) -> dict[str, Any] | None:
        """None if the rank skips the step."""
        match step:
            case Loop():
                return {"times": step.times, "body": self._body(step.body, (*path, "body"), rank)}
            case Work() | Checkpoint():
                iterations = self._durations.get(self._numbers[path])
                takes = (
                    [each[self._real[rank]] for each in iterations] if iterations else [step.takes]
                )
                outer = [self._steps[path[:depth]] for depth in range(2, len(path), 2)]
                return {
                    "takes_s": [self._scaled(each) for each in takes],
                    "loops": [each.times for each in outer if isinstance(each, Loop)],
                    "writers": len(self.real(self._scenario.ranks_of(step))),
                }
            case Init():
                return {
                    "timeout_s": self._scaled(self._settings.process_group.value_s),
                    "store_timeout_s": self._scaled(self._settings.store.value_s),
                    "side_group": self._needs_side_group(None),
                }
            case NewGroup():
                layout = self._scenario.layout(step.group)
                firsts = {layout.members(each)[0] for each in self._real if each in layout.ranks}
                timeout = self._settings.timeout_set_by(step)
                assert timeout is not None
                return {
                    "backend": step.backend and self._scenario.stack_of(step.group).backend,
                    "groups": [self.real(set(layout.members(first))) for first in sorted(firsts)],
                    "timeout_s": self._scaled(timeout.value_s),
                    "side_group": self._needs_side_group(step.group),
                }
            case SetTimeout():
                return {"timeout_s": self._scaled(step.timeout)}
            case MonitoredBarrier():
                timeout = self._settings.monitored_barrier(step.timeout)
                return {"timeout_s": self._scaled(timeout.value_s)}
            case StoreCall():
                return {"key": step.key}
            case Pipeline():
                return self._pipeline(step, rank)
            case Communication():
                return self._communication(step, rank)
        return {}

    def _pipeline(self, step: Pipeline, rank: int) -> dict[str, Any]:
        """The stages are the members that are played."""
        playing = self.real(set(self._scenario.layout(step.group).members(rank)))
        stage = playing.index(self._real[rank])
        forward, backward = (
            {
                "recv": self._communication(each.recv, rank),
                "send": self._communication(each.send, rank),
                "label": each.work.label,
                "cues": self._cues(each.work),
                "takes_s": self._scaled(each.work.takes),
            }
            for each in step.passes()
        )
        order = passes(step.schedule, step.microbatches, stage, len(playing))
        return {"order": order, "forward": forward, "backward": backward}

    def _size(self, step: Communication) -> int:
        """Members cannot tell each other their splits, so uneven calls all take the largest."""
        if not (isinstance(step, Collective) and step.uneven):
            return step.size
        alike = (s for s in self._steps.values() if isinstance(s, Collective) and s.uneven)
        return max(each.size for each in alike if each.group == step.group)

    def _communication(self, step: Communication, rank: int) -> dict[str, Any] | None:
        layout = self._scenario.layout(step.group)
        members = layout.members(rank)
        playing = self.real(set(members))
        other = None
        if isinstance(step, Transfer) and isinstance(step.peer, str):
            neighbour = playing.index(self._real[rank]) + (1 if step.peer == "next" else -1)
            if not 0 <= neighbour < len(playing):
                return None
            other = playing[neighbour]
        elif isinstance(step, Rooted | Transfer):
            named = step.root if isinstance(step, Rooted) else int(step.peer)
            other = self._real[members[layout.index(named)]]
        numel = max(1, self._shrunk.sizes[self._size(step)] // DTYPE_BYTES[step.dtype])
        pieces = len(playing) if step.op in ("reduce_scatter", "all_to_all") else 1
        return {
            "numel": max(1, numel // pieces),
            "magnification": step.numel / numel,
            "algorithm": getattr(step, "algorithm", None),
            "dtype": step.dtype,
            "wait": step.wait,
            "members": len(playing),
            "other": other,
        }

    def _needs_side_group(self, group: str | None) -> bool:
        """Where their backend has no monitored barrier, real jobs keep a gloo group for it."""
        settings = Settings(self._scenario.stack_of(group), self._scenario.timeouts)
        return not settings.backend.has_monitored_barrier and any(
            isinstance(step, MonitoredBarrier) and step.group == group
            for step in self._steps.values()
        )

    def _scaled(self, seconds: Any) -> float:
        return float(seconds) * self._shrunk.time_scale
