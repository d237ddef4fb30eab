"""Plays one rank's part of a scenario with plain `torch.distributed`."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import Counter, deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .hooks.checkpoints import writing
from .hooks.groups import timeout_setter
from .rank import Rank

#: As `staging.parts` writes it: ranks, times and sizes are the real ones.
Step = dict[str, Any]
#: Where a step is in the unrolled program: its index, in a loop the iteration, and so on inwards.
Position = list[int]

_c10d: Any = dist.distributed_c10d


def play(rank: Rank) -> None:
    part = json.loads(rank.plan.path("parts", f"{rank.identity.number}.json").read_text())
    Player(rank, part).play()


class Player:
    """The training script that a scenario stands for, on one rank."""

    def __init__(self, rank: Rank, part: dict[str, Any]) -> None:
        self._rank = rank
        self._part = part
        self._is_nccl = rank.plan.backend != "gloo"
        self._device = torch.device("cpu")
        self._groups: dict[str | None, Any] = {None: None}
        self._side_groups: dict[str | None, Any] = {}
        self._on_the_host: set[str | None] = set()
        self._queued: list[Any] = []
        # A gloo thread that frees a tensor needs the GIL, which destroy holds in older releases.
        self._tensors: deque[torch.Tensor] = deque(maxlen=4)
        self._resume_after: Position = []

    def play(self) -> None:
        rank = self._rank
        rank.identity.attempt = 0
        while not rank.plan.claim("attempts", f"{rank.identity.number}-{rank.identity.attempt}"):
            rank.identity.attempt += 1
        self._resume_after = self._last_checkpoint()
        if rank.plan.backend == "nccl":
            self._device = torch.device("cuda", rank.identity.number % rank.plan.gpus)
            torch.cuda.set_device(self._device)
            torch.zeros(1, device=self._device)
        self._await_the_others()
        origin = rank.plan.clock_origin()
        rank.journal.write("ready")
        rank.calls.label = "start-up"
        rank.schedule.start(origin)
        try:
            self._run(self._part["steps"], [])
        except Exception as error:
            if not (self._part["teardown_cues"] and dist.is_initialized()):
                raise
            # As with an exit handler, the error is printed before the teardown begins.
            sys.excepthook(type(error), error, error.__traceback__)
            for cue in self._part["teardown_cues"]:
                rank.schedule.reach(cue)
            sys.exit(1)

    def _await_the_others(self) -> None:
        """Imports take longer than a scaled timeout, and are no part of the scenario."""
        plan, attempt = self._rank.plan, str(self._rank.identity.attempt)
        plan.claim("ready", attempt, str(self._rank.identity.number))
        # A node that restarts alone has to find out for itself that the others do not come back.
        node = plan.node_of(self._rank.identity.number)
        for other, other_node in enumerate(plan.nodes):
            if attempt == "0" or self._part["restarts_together"] or other_node == node:
                while not plan.path("ready", attempt, str(other)).exists():
                    time.sleep(0.005)

    def _last_checkpoint(self) -> Position:
        """The latest that every rank which writes it has finished."""
        folder = self._rank.plan.path("checkpoints", "any").parent
        written = Counter(name.partition("@")[0] for name in os.listdir(folder))
        checkpoints = [(json.loads(name), count) for name, count in written.items()]
        return max((at for (at, writers), count in checkpoints if count == writers), default=[])

    def _run(self, steps: list[Step], outer: Position) -> None:
        rank = self._rank
        for step in steps:
            position = [*outer, step["index"]]
            if position <= self._resume_after and not step["repeats_after_restart"]:
                continue
            rank.groups.step_group = step["group"]
            if self._reach(step):
                self._take(step, position)

    def _reach(self, step: Step) -> bool:
        """Lets the step's faults strike. False if one makes the rank leave it out."""
        rank = self._rank
        rank.calls.label = step["label"]
        rank.schedule.reach("")
        for cue in step["cues"]:
            rank.schedule.reach(cue)
        return rank.takes_step()

    def _take(self, step: Step, position: Position) -> None:
        match step["op"]:
            case "loop":
                for repetition in range(step["times"]):
                    self._run(step["body"], [*position, repetition])
            case "work" | "checkpoint":
                self._work(step, position)
            case "init":
                self._init(step)
            case "new_group":
                self._new_group(step)
            case "set_timeout":
                set_timeout = getattr(_c10d, timeout_setter(_c10d))
                set_timeout(_seconds(step["timeout_s"]), self._groups[step["group"]])
            case "destroy":
                self._sync()
                dist.destroy_process_group(self._groups[step["group"]])
                self._side_groups.pop(step["group"], None)
                self._groups = (
                    {**self._groups, step["group"]: None} if step["group"] else {None: None}
                )
            case "store_set":
                _c10d._get_default_store().set(step["key"], "1")
            case "store_get":
                _c10d._get_default_store().get(step["key"])
            case "monitored_barrier":
                group = self._side_groups.get(step["group"]) or self._groups[step["group"]]
                _c10d.monitored_barrier(group, _seconds(step["timeout_s"]))
            case "pipeline":
                self._pipeline(step)
            case "sync":
                self._sync()
            case _:
                self._communicate(step)

    def _work(self, step: Step, position: Position) -> None:
        occurrence = 0
        for repetition, times in zip(position[1::2], step["loops"], strict=True):
            occurrence = occurrence * times + repetition
        takes_s = step["takes_s"][occurrence % len(step["takes_s"])]
        if step["op"] == "work":
            self._spend(takes_s)
            return
        rank = self._rank
        path = rank.plan.path("written", str(rank.identity.number))
        with path.open("wb", buffering=0) as file, writing(file) as write:
            file.write(b"checkpoint")
            self._spend(takes_s * write.fraction)
        name = json.dumps([position, step["writers"]])
        rank.plan.claim("checkpoints", f"{name}@{rank.identity.number}")

    def _spend(self, takes_s: float) -> None:
        began = time.monotonic()
        with self._rank.calls.span("work"):
            while (left_s := self._rank.damage.end_of_work(began, takes_s) - time.monotonic()) > 0:
                time.sleep(left_s)

    def _pipeline(self, step: Step) -> None:
        output = None
        for is_forward in step["order"]:
            one = step["forward" if is_forward else "backward"]
            self._exchange(step, {dist.isend: output, dist.irecv: one["recv"]})
            if self._reach(one):
                self._spend(one["takes_s"])
            output = one["send"]
        self._exchange(step, {dist.isend: output})

    def _exchange(self, step: Step, transfers: dict[Any, Step | None]) -> None:
        calls, batch = self._rank.calls, []
        calls.label, calls.algorithm = step["label"], None
        for function, each in transfers.items():
            if each:
                calls.magnification = each["magnification"]
                tensor, group = self._tensor(each, step["group"]), self._groups[step["group"]]
                batch.append(dist.P2POp(function, tensor, each["other"], group))
        self._queued += _c10d.batch_isend_irecv(batch) if batch else []
        self._sync()

    def _init(self, step: Step) -> None:
        eager = self._is_nccl and self._part["eager_init"]
        dist.init_process_group(
            None if self._part["backend"] == "undefined" else self._part["backend"],
            timeout=_seconds(step["timeout_s"]),
            device_id=self._device if eager else None,
        )
        _c10d._get_default_store().set_timeout(_seconds(step["store_timeout_s"]))
        if step["side_group"]:
            self._side_groups[None] = dist.new_group(
                backend="gloo", timeout=_seconds(step["timeout_s"])
            )

    def _new_group(self, step: Step) -> None:
        timeout = _seconds(step["timeout_s"])
        if step["backend"] == "gloo":
            self._on_the_host.add(step["group"])
        for members in step["groups"]:
            group = dist.new_group(members, timeout, step["backend"])
            side = dist.new_group(members, timeout, "gloo") if step["side_group"] else None
            if self._rank.identity.number in members:
                self._groups[step["group"]], self._side_groups[step["group"]] = group, side

    def _communicate(self, step: Step) -> None:
        calls = self._rank.calls
        calls.magnification, calls.algorithm = step["magnification"], step["algorithm"]
        work = self._issue(step, asynchronous=not step["wait"])
        if work is not None:
            self._queued.append(work)
        if step["wait"]:
            self._sync()

    def _tensor(self, step: Step, group: str | None, pieces: int = 1) -> torch.Tensor:
        dtype = getattr(torch, step["dtype"])
        device = "cpu" if group in self._on_the_host else self._device
        self._tensors.append(torch.zeros(step["numel"] * pieces, dtype=dtype, device=device))
        return self._tensors[-1]

    def _issue(self, step: Step, asynchronous: bool) -> Any:
        def tensor(pieces: int = 1) -> torch.Tensor:
            return self._tensor(step, step["group"], pieces)

        op, size, other = step["op"], step["members"], step["other"]
        options = {"group": self._groups[step["group"]], "async_op": asynchronous}
        is_root = other == self._rank.identity.number
        match op:
            case "barrier":
                return _c10d.barrier(**options)
            case "all_reduce":
                return _c10d.all_reduce(tensor(), **options)
            case "broadcast" | "reduce":
                return getattr(_c10d, op)(tensor(), other, **options)
            case "all_gather":
                return _c10d.all_gather(list(tensor(size).chunk(size)), tensor(), **options)
            case "reduce_scatter":
                return _c10d.reduce_scatter(tensor(), list(tensor(size).chunk(size)), **options)
            case "all_to_all":
                return _c10d.all_to_all_single(tensor(size), tensor(size), **options)
            case "gather" | "scatter":
                pieces = list(tensor(size).chunk(size)) if is_root else None
                return getattr(_c10d, op)(tensor(), pieces, other, **options)
        return getattr(_c10d, f"i{op}")(tensor(), other, group=options["group"])

    def _sync(self) -> None:
        while self._queued:
            self._queued.pop(0).wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            self._rank.calls.settle()


def _seconds(seconds: float) -> timedelta:
    return timedelta(seconds=seconds)
