"""One step of a pipeline: every stage takes its passes, and hands tensors to its neighbours."""

from collections.abc import Callable, Iterator

import numpy as np

from hangsim.scenarios import Step
from hangsim.scenarios.pytorch.schedules import passes
from hangsim.scenarios.steps import Pass, Pipeline, Transfer

from ..c10d.distributed import Distributed
from ..time.arrays import NOBODY, Action, Ints, joined
from ..time.clock import END_OF_TIME, Phase, ticks
from ..time.state import Aide, Part
from .faults import Faults
from .interpreter import Label, Program

#: The name of a place, the step that it belongs to, and what a rank does there.
Line = tuple[str, Step, Action]
_FORWARD, _BACKWARD, _OVER = range(3)


class Stages(Part):
    """The ranks in one pipeline step, each at its own place in its stage's schedule."""

    def __init__(
        self, step: Pipeline, program: Program, distributed: Distributed, faults: Faults
    ) -> None:
        super().__init__(program.clock)
        self.step = step
        self.passes = step.passes()
        self.group = distributed.backends[step.group].group
        self._program = program
        self._distributed = distributed
        self._faults = faults
        stages = self.group.layout.size
        orders = [passes(step.schedule, step.microbatches, each, stages) for each in range(stages)]
        kinds = np.where(orders, _FORWARD, _BACKWARD)
        self._schedule = np.pad(kinds, ((0, 0), (0, 1)), constant_values=_OVER)
        self._taken: Ints = np.zeros(program.ranks.size, np.int64)

    def lines(self) -> Iterator[Line]:
        """Each is to be emitted before the next is asked for, since labels count instructions."""
        step, program, code = self.step, self._program, self._program.ranks.instructions
        starts = (Label(), Label(), Label())
        top = len(code)

        def choose(ranks: Ints) -> Ints:
            stage = self.group.seat_of[ranks] % self.group.layout.size
            kinds = self._schedule[stage, self._taken[ranks]]
            self._taken[ranks] = (self._taken[ranks] + 1) * (kinds != _OVER)
            for kind, start in enumerate(starts):
                program.goto(ranks[kinds == kind], start.position)
            return NOBODY

        yield step.label, step, choose
        for start, each in zip(starts, self.passes, strict=False):
            start.position = len(code)
            yield from self._pass(each)
            yield step.label, step, lambda ranks: program.goto(ranks, top)
        starts[_OVER].position = len(code)
        yield step.label, step, self._distributed.streams.synchronize

    def _pass(self, one: Pass) -> Iterator[Line]:
        step, ranks, worked = self.step, self._program.ranks, Label()
        length = ticks(step.forward if one is self.passes[_FORWARD] else step.backward)

        def work(cohort: Ints) -> Ints:
            ranks.wake.set(cohort, self.clock.now + length)
            return NOBODY

        yield from self._transfer(one.recv)
        yield step.label, step, self._distributed.streams.synchronize
        for trigger in self._faults.before(one.work, self._jump(worked)):
            yield one.work.label, one.work, trigger
        yield step.label, one.work, work
        worked.position = len(ranks.instructions)
        yield from self._transfer(one.send)

    def _transfer(self, transfer: Transfer) -> Iterator[Line]:
        if self.group.layout.size == 1:
            return
        has_peer, done = self.group.seating.pair_seats(transfer) >= 0, Label()

        def sort(ranks: Ints) -> Ints:
            self._program.goto(ranks[~has_peer[ranks]], done.position)
            return ranks[has_peer[ranks]]

        backend = self._distributed.backends[transfer.group]
        for action in (sort, self.group.require, *backend.transfer(transfer, is_batched=True)):
            yield transfer.label, transfer, action
        done.position = len(self._program.ranks.instructions)

    def _jump(self, label: Label) -> Action:
        return lambda ranks: self._program.goto(ranks, label.position)


class Replay(Aide):
    """A shortcut: a step that all ranks begin together takes as long as it did the last time."""

    def __init__(
        self,
        stages: Stages,
        program: Program,
        distributed: Distributed,
        faults: Faults,
        is_quiet: Callable[[], bool],
    ) -> None:
        super().__init__(program.clock)
        self._stages = stages
        self._program = program
        self._distributed = distributed
        self._faults = faults
        self._is_quiet = is_quiet
        self._end = Label()
        self._arrived: list[Ints] = []
        self._has_finished = np.zeros(program.ranks.size, np.bool_)
        self._began: tuple[int, int] | None = None
        """When the step that is being timed began, and how many faults had struck by then."""
        self._lengths = np.full(program.ranks.size, -1)

    def around(self, lines: Iterator[Line]) -> Iterator[Line]:
        step = self._stages.step
        yield step.label, step, self._gather
        yield from lines
        yield step.label, step, self._time
        self._end.position = len(self._program.ranks.instructions)

    def _gather(self, cohort: Ints) -> Ints:
        """Ranks that come in one instant may come in several cohorts."""
        if not self._arrived:
            self._program.clock.at(self._program.clock.now, Phase.SETTLE, self._begin)
        self._arrived.append(cohort)
        return NOBODY

    def _begin(self) -> None:
        ranks, now = self._program.ranks, self._program.clock.now
        cohort, self._arrived = joined(*self._arrived), []
        is_clean = cohort.size == ranks.size and ranks.running.all() and self._is_quiet()
        if not is_clean or (self._began and self._began[1] != self._faults.strikes):
            self._began = None
        if self._began and self._lengths.min() >= 0:
            if self._replays():
                return
        elif is_clean and self._has_finished.all():
            # The first step builds the communicator and connects links, so it is not typical.
            self._began = (now, self._faults.strikes)
            self._lengths[:] = -1
        ranks.resume(cohort)

    def _time(self, cohort: Ints) -> Ints:
        self._has_finished[cohort] = True
        if self._began:
            first = cohort[self._lengths[cohort] < 0]
            self._lengths[first] = self._program.clock.now - self._began[0]
        return cohort

    def _replays(self) -> bool:
        clock, ranks, stages = self._program.clock, self._program.ranks, self._stages
        longest, count = int(self._lengths.max()), stages.step.microbatches
        visits = [(each.work, ranks.running, count) for each in stages.passes]
        if (
            clock.now + longest >= min(clock.horizon, clock.next_due(), END_OF_TIME)
            or any(longest >= group.shortest_timeout for group in self._distributed.groups)
            or not self._faults.count_quietly([*visits])
        ):
            return False
        for channel in self._distributed.backends[stages.step.group].channels:
            for call in channel.calls:
                if any(call.step is each.send for each in stages.passes):
                    channel.completed[call.seat_of[call.seat_of >= 0] // 2] += count
        ranks.position[:] = self._end.position - 1
        ranks.wake.set(ranks.all, clock.now + self._lengths)
        return True
