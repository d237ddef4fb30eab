"""Turns the steps of a program into the instructions that ranks go through."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hangsim.scenarios import RankSet, Step, format_duration, walk
from hangsim.scenarios import steps as op

from . import lockstep
from .arrays import NOBODY, Action, Ints, Mask, mask_of
from .debug import DebugWrapper
from .durations import Durations
from .gloo import GlooGroup, connect_full_mesh
from .group import Group
from .nccl import NcclGroup
from .program import Bookmark, Instruction
from .steady import Pacer

if TYPE_CHECKING:
    from .job import Job

_BACKENDS: dict[str, type[Group]] = {"gloo": GlooGroup, "nccl": NcclGroup}


class Label:
    """An instruction's place, which a jump can name before it is known."""

    position = 0


class Compiler:
    def __init__(self, job: Job, resume_after: Bookmark | None) -> None:
        self._job = job
        self._scenario = job.scenario
        self._code = job.program.instructions
        self._numbers = {id(step): n for n, (_, step) in enumerate(walk(job.scenario.program))}
        self._resume_after = resume_after
        self._resumption = Label()
        self._loops: tuple[op.Loop, ...] = ()
        self._wrappers: dict[Group, DebugWrapper] = {}
        backend = _BACKENDS[job.scenario.stack.backend]
        job.groups[None] = backend(job, None, job.settings.process_group)
        for _, step in walk(job.scenario.program):
            if isinstance(step, op.NewGroup):
                timeout = job.settings.group_timeout(step.group, step.timeout)
                job.groups[step.group] = backend(job, step.group, timeout)

    def compile(self) -> None:
        job = self._job
        self._emit("start", None, lambda ranks: ranks)
        self._emit("rendezvous", None, *job.faults.at_rendezvous(), *job.launcher.rendezvous())
        if self._resume_after:
            self._resume(self._resume_after)
        self._block(self._scenario.program)
        self._emit("exit", None, job.streams.synchronize, job.watchdog.join, self._finish)

    def _resume(self, bookmark: Bookmark) -> None:
        """A restarted job sets itself up again, and goes straight to its checkpoint."""
        for _, step in walk(self._scenario.program):
            if step is bookmark.step:
                break
            if op.repeats_after_restart(step):
                self._step(step)

        def jump(ranks: Ints) -> Ints:
            laps = np.array(bookmark.laps, np.int64)
            self._job.program.laps[: len(laps), ranks] = laps[:, None]
            return self._job.program.goto(ranks, self._resumption.position)

        self._emit("resume", None, jump)

    def _block(self, steps: Sequence[Step]) -> None:
        ends = [Label() for _ in steps]
        crossings = self._crossings(steps, ends)
        for index, step in enumerate(steps):
            if index in crossings:
                self._emit(step.label, step, crossings[index])
            self._step(step)
            ends[index].position = len(self._code)
            if self._resume_after and step is self._resume_after.step:
                self._resumption.position = len(self._code)

    def _crossings(self, steps: Sequence[Step], ends: list[Label]) -> dict[int, Action]:
        """For each step of a loop's body that draws, a shortcut over it and those after it."""
        job = self._job
        if (
            not (self._loops and job.shortcuts)
            or job.watcher.medians
            or job.watcher.sees_every_pass
        ):
            return {}
        crossings: dict[int, Action] = {}
        legs: list[tuple[lockstep.Leg, Label]] = []
        for index, step in reversed(list(enumerate(steps))):
            if not lockstep.can_cross(step):
                legs = []
                continue
            legs = [(lockstep.leg_of(job, step, self._durations, self._times), ends[index]), *legs]
            if op.is_drawn([step]):
                crossings[index] = lockstep.Crossing(job, legs, len(self._loops))
        return crossings

    def _step(self, step: Step) -> None:
        end = Label()
        self._only(self._scenario.ranks_of(step), step, end)
        self._emit(step.label, step, *self._job.faults.before(step, self._jump(end)))
        watcher = self._job.watcher
        self._emit(step.label, step, *watcher.before(self._job, step))
        if isinstance(step, op.Loop):
            self._loop(step, end)
        else:
            self._emit(step.label, step, *self._actions(step), *watcher.after(self._job, step))
        end.position = len(self._code)

    def _loop(self, loop: op.Loop, end: Label) -> None:
        program, depth = self._job.program, len(self._loops)
        self._only(self._busy_in(loop), loop, end)
        top, pacer = len(self._code), Pacer(self._job, (*self._times, loop.times))

        def repeat(ranks: Ints) -> Ints:
            laps = program.laps[depth, ranks] + 1
            again: Mask = laps < loop.times
            program.laps[depth, ranks] = laps * again
            program.goto(ranks[again], top)
            return ranks[~again]

        with self._inside(loop):
            self._block(loop.body)
            self._emit(loop.label, loop, pacer.passing, repeat)

    def _actions(self, step: Step) -> list[Action]:
        job = self._job
        if isinstance(step, op.Work):
            return [self._work(step)]
        if isinstance(step, op.Checkpoint):
            return [self._work(step), job.program.save]
        if isinstance(step, op.Sync):
            return [job.streams.synchronize]
        world, group = job.groups[None], job.groups[step.group]
        match step:
            case op.Init():
                return [*job.store.join(), *self._creation(group), job.initialised]
            case op.NewGroup():
                return [world.require, *self._creation(group)]
            case op.Destroy():
                doomed = [group] if step.group else job.groups.values()
                ending = [each.destroy for each in doomed]
                return [group.require, job.streams.synchronize, job.watchdog.join, *ending]
            case op.SetTimeout():
                timeout = job.settings.changed_timeout(step.group, step.timeout)
                return [group.require, group.timeout_setter(timeout)]
            case op.StoreCall():
                key = job.store.key(step.key)
                if step.op == "store_get":
                    return [world.require, key.get]
                key.setters |= mask_of(self._scenario.ranks_of(step), self._scenario.world_size)
                return [world.require, key.set]
            case op.MonitoredBarrier():
                return [group.require, *group.monitored_barrier(step)]
            case op.Transfer():
                return [group.require, *group.transfer(step)]
        assert isinstance(step, op.Collective | op.Rooted)
        check = self._wrapper(group).check(step) if job.settings.debug_detail else []
        return [group.require, *check, *group.collective(step)]

    def _creation(self, group: Group) -> list[Action]:
        job = self._job
        actions = group.creation()
        if job.settings.debug_detail and isinstance(group, NcclGroup):
            actions += connect_full_mesh(group)
        if job.settings.init_barrier:
            actions.append(job.store.barrier(group.local_id + 1, group.timeouts[0]))
        return [*actions, group.made]

    def _wrapper(self, group: Group) -> DebugWrapper:
        if group not in self._wrappers:
            self._wrappers[group] = DebugWrapper(group, group.members)
        return self._wrappers[group]

    def _work(self, step: op.Work | op.Checkpoint) -> Action:
        job, durations = self._job, self._durations(step, self._times)
        length = "" if isinstance(step.takes, op.Spread) else f" ({format_duration(step.takes)})"
        worth_telling = step.name and not self._loops

        def work(ranks: Ints) -> Ints:
            if worth_telling:
                job.journal.note("step", ranks, f"began {step.name}{length}")
            job.ranks.wake.set(ranks, job.clock.now + durations.of(ranks))
            return NOBODY

        return work

    def _durations(self, step: op.Work | op.Checkpoint, loops: tuple[int, ...]) -> Durations:
        return Durations(self._job, step, self._numbers[id(step)], loops)

    def _finish(self, ranks: Ints) -> Ints:
        self._job.journal.note("end", ranks, "finished")
        return self._job.ranks.leave(ranks, "completed", 0)

    def _busy_in(self, step: Step) -> RankSet:
        """The ranks for which a step is not empty."""
        ranks = self._scenario.ranks_of(step)
        if not isinstance(step, op.Loop):
            return ranks
        return ranks & RankSet.union(self._busy_in(inner) for inner in step.body if step.times)

    def _only(self, ranks: RankSet, step: Step, end: Label) -> None:
        """Sends every other rank to `end`."""
        takes_part = mask_of(ranks, self._scenario.world_size)
        if isinstance(step, op.Transfer):
            takes_part &= self._job.groups[step.group].peers(step) >= 0
        if takes_part.all():
            return
        jump = self._jump(end)

        def sort(cohort: Ints) -> Ints:
            staying = takes_part[cohort]
            jump(cohort[~staying])
            return cohort[staying]

        self._emit(step.label, step, sort)

    def _jump(self, label: Label) -> Action:
        return lambda ranks: self._job.program.goto(ranks, label.position)

    def _emit(self, where: str, step: Step | None, *actions: Action) -> None:
        self._code += (Instruction(action, where, self._loops, step) for action in actions)

    @property
    def _times(self) -> tuple[int, ...]:
        return tuple(loop.times for loop in self._loops)

    @contextmanager
    def _inside(self, loop: op.Loop) -> Iterator[None]:
        self._loops += (loop,)
        yield
        self._loops = self._loops[:-1]
