"""Turns the steps of a program into the instructions that ranks go through."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from hangsim.scenarios import RankSet, Scenario, Step, format_duration, walk
from hangsim.scenarios import steps as op

from ..c10d.distributed import Distributed
from ..launchers.monitors import Heartbeats
from ..processes.instructions import Instruction
from ..time.arrays import NOBODY, Action, Ints, Mask, mask_of
from ..time.blocks import keep, read, write
from .checkpoints import Bookmark, Checkpoints
from .durations import Durations
from .faults import Faults
from .interpreter import Label, Program
from .pipeline import Stages
from .shortcuts import Shortcuts
from .watcher import Watcher


class Compiler:
    """Lays out a program once for all ranks: control flow and work here, calls by `Distributed`."""

    def __init__(
        self,
        scenario: Scenario,
        program: Program,
        distributed: Distributed,
        faults: Faults,
        durations: Durations,
        checkpoints: Checkpoints,
        heartbeats: Heartbeats,
        watcher: Watcher,
        shortcuts: Shortcuts | None,
    ) -> None:
        self._scenario = scenario
        self._program = program
        self._distributed = distributed
        self._faults = faults
        self._durations = durations
        self._checkpoints = checkpoints
        self._heartbeats = heartbeats
        self._watcher = watcher
        self._shortcuts = shortcuts
        self._ranks = program.ranks
        self._code = program.ranks.instructions
        self._resume_after: Bookmark | None = None
        self._resumption = Label()
        self._loops: tuple[op.Loop, ...] = ()

    def compile(self, rendezvous: list[Action], resume_after: Bookmark | None) -> None:
        """`rendezvous` is what the launcher does before the script starts."""
        self._resume_after = resume_after
        self._emit("start", None, lambda ranks: ranks)
        self._emit("rendezvous", None, *self._faults.at_rendezvous(), *rendezvous)
        self._emit("start", None, *self._heartbeats.resets)
        if resume_after:
            self._resume(resume_after)
        self._block(self._scenario.program)
        if background := self._checkpoints.in_background:
            self._emit(background.label, background, self._checkpoints.await_write)
        self._emit("exit", None, *self._distributed.shutdown(), self._finish)

    def _resume(self, bookmark: Bookmark) -> None:
        """A restarted job sets itself up again, and goes straight to its checkpoint."""
        for _, step in walk(self._scenario.program):
            if step is bookmark.step:
                break
            if op.repeats_after_restart(step):
                self._step(step)

        def jump(ranks: Ints) -> Ints:
            iterations = np.array(bookmark.iterations, np.int64)
            self._program.iterations[: len(iterations), ranks] = iterations[:, None]
            return self._program.goto(ranks, self._resumption.position)

        self._emit("resume", None, jump)

    def _block(self, steps: Sequence[Step]) -> None:
        ends = [Label() for _ in steps]
        crossings = self._shortcuts.crossings(steps, ends, self._times) if self._shortcuts else {}
        for index, step in enumerate(steps):
            if index in crossings:
                self._emit(step.label, step, crossings[index])
            if stretch := self._shortcuts and self._shortcuts.stretch(step, self._loops):
                self._emit(step.label, step, stretch.enter)
                self._step(step)
                self._emit(step.label, step, stretch.leave)
                stretch.end.position = len(self._code)
            else:
                self._step(step)
            ends[index].position = len(self._code)
            if self._resume_after and step is self._resume_after.step:
                self._resumption.position = len(self._code)

    def _step(self, step: Step) -> None:
        end = Label()
        self._only(self._scenario.ranks_of(step), step, end)
        self._emit(step.label, step, *self._faults.before(step, self._jump(end)))
        self._emit(step.label, step, *self._watcher.before(step))
        if isinstance(step, op.Loop):
            self._loop(step, end)
        elif isinstance(step, op.Pipeline):
            self._pipeline(step)
        else:
            self._emit(step.label, step, *self._actions(step), *self._watcher.after(step))
        end.position = len(self._code)

    def _loop(self, loop: op.Loop, end: Label) -> None:
        program, depth = self._program, len(self._loops)
        self._only(self._busy_in(loop), loop, end)
        if wave := self._shortcuts and self._shortcuts.wavefront(loop):
            self._emit(loop.label, loop, wave.enter)
        top = len(self._code)
        pacers = [self._shortcuts.pacer((*self._times, loop.times))] if self._shortcuts else []

        def repeat(ranks: Ints) -> Ints:
            iterations = read(program.iterations[depth], ranks) + 1
            again: Mask = iterations < loop.times
            write(program.iterations[depth], ranks, iterations * again)
            program.goto(keep(ranks, again), top)
            return ranks[~again]

        with self._inside(loop):
            self._block(loop.body)
            self._emit(loop.label, loop, *self._heartbeats.resets)
            if wave:
                self._emit(loop.label, loop, wave.hold, wave.let_go)
                wave.goes_on.position = len(self._code) + len(pacers)
            self._emit(loop.label, loop, *pacers, repeat)

    def _pipeline(self, step: op.Pipeline) -> None:
        stages = Stages(step, self._program, self._distributed, self._faults)
        lines = stages.lines()
        if self._shortcuts and self._loops:
            lines = self._shortcuts.replay(stages).around(lines)
        for line in lines:
            self._emit(*line)

    def _actions(self, step: Step) -> list[Action]:
        if isinstance(step, op.Work):
            return [self._work(step)]
        if isinstance(step, op.Checkpoint):
            return self._checkpoint(step)
        return self._distributed.actions(step)

    def _checkpoint(self, step: op.Checkpoint) -> list[Action]:
        checkpoints = self._checkpoints
        checkpoints.place(step, len(self._code))
        one_at_a_time: list[Action] = [checkpoints.await_write] if checkpoints.in_background else []
        if step.is_async:
            durations = self._durations.of(step, self._times)
            return [*one_at_a_time, partial(checkpoints.begin_write, step, durations)]
        return [*one_at_a_time, self._work(step), partial(checkpoints.save, step)]

    def _work(self, step: op.Work | op.Checkpoint) -> Action:
        durations = self._durations.of(step, self._times)
        length = "" if isinstance(step.takes, op.Spread) else f" ({format_duration(step.takes)})"
        worth_telling = step.name and not self._loops

        def work(ranks: Ints) -> Ints:
            if worth_telling:
                self._ranks.journal.note("step", ranks, f"began {step.name}{length}")
            self._ranks.wake.set(ranks, self._ranks.clock.now + durations(ranks))
            return NOBODY

        return work

    def _finish(self, ranks: Ints) -> Ints:
        self._ranks.journal.note("end", ranks, "finished")
        return self._ranks.leave(ranks, "completed", 0)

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
            takes_part &= self._distributed.backends[step.group].group.seating.pair_seats(step) >= 0
        if takes_part.all():
            return
        jump = self._jump(end)

        def sort(cohort: Ints) -> Ints:
            staying = read(takes_part, cohort)
            jump(keep(cohort, ~staying))
            return keep(cohort, staying)

        self._emit(step.label, step, sort)

    def _jump(self, label: Label) -> Action:
        return lambda ranks: self._program.goto(ranks, label.position)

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
