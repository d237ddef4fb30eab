"""The ranks as processes: where each main thread is, and how each process ends."""

from collections.abc import Callable
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from hangsim.diagnosis import Fate, RankRow, fold
from hangsim.scenarios import Step, Symptom

from ..time.arrays import NOBODY, Ints, Mask, constant, distinct, set_of, split
from ..time.blocks import keep, read, write
from ..time.clock import NEVER, Phase, Timer, seconds, ticks
from ..time.hooks import Hook
from ..time.state import Part
from .instructions import Instruction
from .journal import Journal
from .messages import Text, Trouble

SHUTDOWN = ticks(0.5)
"""From the end of a script to the end of its process: an interpreter with torch is slow to stop."""
SIGABRT, SIGKILL, SIGTERM = -6, -9, -15

_FATES: tuple[Fate, ...] = get_args(Fate)


class Ranks(Part):
    """The Python process of every rank, with its main thread."""

    def __init__(self, journal: Journal, size: int) -> None:
        super().__init__(journal.clock)
        self.journal = journal
        self.size = size
        self.all = constant(np.arange(size))
        self.instructions: list[Instruction] = []
        self.passing: tuple[Ints, int] | None = None
        """The cohort that runs, and its instruction. Most go straight on, so it is noted late."""
        self.alive: Mask = np.ones(size, np.bool_)
        self.running: Mask = np.ones(size, np.bool_)
        """Whether the main thread is still in the program."""
        self.held: Mask = np.zeros(size, np.bool_)
        """Whether the main thread stands still for no reason that the program gives."""
        self.lingering: Mask = np.zeros(size, np.bool_)
        """Whether the script has ended, and the interpreter waits for another thread to."""
        self.threads_run: Mask = np.ones(size, np.bool_)
        """Whether torch's own threads do. They outlive a script that stalls in its exit handler."""
        self.launched: Mask = np.ones(size, np.bool_)
        """Whether the rank has a process in this attempt."""
        self.other_threads_end: Callable[[Ints], int | Ints] = lambda ranks: 0
        """When the threads that these processes join at exit will be over, as things stand."""
        self.failed: Mask = np.zeros(size, np.bool_)
        """Whether the rank failed by itself."""
        self.exit_code = np.zeros(size, np.int32)
        self.wake = Timer(self.clock, size, Phase.RUN, self._run, self.all)
        self.last_end = self.clock.now
        self.on_wake: Hook[[Ints]] = Hook()
        """These main threads can go on to their next instruction."""
        self.on_freeze: Hook[[Ints, int]] = Hook()
        self.on_leave: Hook[[Ints]] = Hook()
        """They have left the program, one way or another."""
        self.on_exit: Hook[[Ints]] = Hook()
        """Their processes are gone."""
        self._position = np.zeros(size, np.int32)
        self._frozen_until = self.clock.frozen_until
        self._exit = Timer(self.clock, size, Phase.CLOSE, self._vanish)
        self._fate = np.full(size, _FATES.index("stuck"), np.int8)
        self._fate_at: Ints = np.zeros(size, np.int64)
        self._errors: list[Trouble] = []
        self._error = np.full(size, -1, np.int32)
        self._error_position = np.zeros(size, np.int32)

    @property
    def position(self) -> NDArray[np.int32]:
        """The instruction that each rank is in."""
        self.note_position()
        return self._position

    @property
    def frozen(self) -> Mask:
        return self._frozen_until > self.clock.now

    @property
    def remaining(self) -> Mask:
        """The processes that are not about to be gone."""
        return self.running | self.lingering

    @property
    def has_error(self) -> Mask:
        return self._error >= 0

    @property
    def at_work(self) -> Mask:
        is_work = np.array([each.is_work for each in self.instructions])
        at_work: Mask = is_work[self.position] & (self.wake.due < NEVER) & ~self.held
        return at_work

    def note_position(self) -> None:
        if self.passing:
            write(self._position, *self.passing)
            self.passing = None

    def are_in(self, step: Step) -> Mask:
        places = [at for at in distinct(self.position) if self.instructions[at].step is step]
        return np.isin(self.position, places)

    def instruction_of(self, rank: int) -> Instruction:
        return self.instructions[int(self.position[rank])]

    def left_at(self, ranks: Ints) -> Ints:
        return self._fate_at[ranks]

    def show(self, symptom: Symptom) -> Mask:
        """The ranks whose first error is of this kind."""
        numbers = [number for number, error in enumerate(self._errors) if error.symptom == symptom]
        return np.isin(self._error, numbers)

    def have(self, fate: Fate) -> Mask:
        return np.equal(self._fate, _FATES.index(fate))

    def resume(self, ranks: Ints) -> None:
        """Lets blocked ranks go on to their next instruction."""
        self.wake.set(ranks, self.clock.now)

    def report(self, ranks: Ints, error: Trouble) -> None:
        """Records an error. Each rank's first one goes into its row of the Run."""
        if not ranks.size:
            return
        first = ranks[self._error[ranks] < 0]
        self._error[first] = len(self._errors)
        self._error_position[first] = self.position[first]
        self._errors.append(error)
        self.failed[ranks] |= error.own
        self.journal.report(ranks, error)

    def throw(self, ranks: Ints, error: Trouble) -> Ints:
        """An exception in the main thread, which nothing catches."""
        ranks = ranks[self.running[ranks]]
        self.report(ranks, error)
        self.journal.write(ranks, error.text, "raised")
        for position, here in split(ranks, self.position[ranks]):
            where = self.instructions[position].where
            self.journal.note("error", here, f"raised {error.symptom} in {where}")
        return self.leave(ranks, "raised", 1)

    def later(
        self, ranks: Ints, after: int, action: Callable[[Ints], None], phase: Phase = Phase.CLOSE
    ) -> None:
        """Has a thread of each rank act after a while, or when it thaws, unless it has ended."""

        def act(which: Ints) -> None:
            due = ranks if which.size == ranks.size else ranks[which]
            if (still_there := keep(due, read(self.threads_run, due))).size:
                action(still_there)

        if ranks.size:
            Timer(self.clock, ranks.size, phase, act, ranks).set_once(self.clock.now + after)

    def fail_soon(
        self, ranks: Ints, error: Trouble, *, after: int = 0, abort: bool = False
    ) -> None:
        """An error that comes when all who run in this instant have: raised, or as SIGABRT."""

        def fail(due: Ints) -> None:
            if abort:
                self.report(due, error)
                self.abort(due, error.text)
            else:
                self.throw(due, error)

        self.later(ranks, after, fail, Phase.ERROR)

    def leave(self, ranks: Ints, fate: Fate, exit_code: int) -> Ints:
        """The script ends, and the process soon after."""
        self._seal(ranks, fate, exit_code)
        soonest = self.clock.now + SHUTDOWN
        gone_at = np.maximum(self.other_threads_end(ranks), np.full_like(ranks, soonest))
        self.lingering[ranks] = gone_at > soonest
        self.journal.note("end", ranks[gone_at > soonest], "could not exit yet")
        self._exit.hasten(ranks, gone_at)
        return NOBODY

    def hasten_exits(self) -> None:
        """What lingering processes wait for may be over sooner than it seemed."""
        if (ranks := np.flatnonzero(self.lingering)).size:
            self._exit.hasten(ranks, np.maximum(self.other_threads_end(ranks), self.clock.now))

    def leave_out(self, ranks: Mask) -> None:
        """Their launcher does not start them."""
        self.launched[ranks] = self.alive[ranks] = False
        self.running[ranks] = self.threads_run[ranks] = False

    def end(self, ranks: Ints, fate: Fate, exit_code: int) -> Ints:
        """A signal ends the process. One that was already on its way out keeps its fate."""
        ranks = ranks[self.alive[ranks]]
        self._seal(ranks[self.remaining[ranks]], fate, exit_code)
        self.lingering[ranks] = False
        self._exit.hasten(ranks, self.clock.now)
        return NOBODY

    def abort(self, ranks: Ints, last_words: Text) -> None:
        ranks = ranks[self.threads_run[ranks]]
        self.journal.write(ranks, last_words, "plain")
        self.journal.note("end", ranks, "aborted (SIGABRT)")
        self.end(ranks, "aborted", SIGABRT)

    def freeze(self, ranks: Ints, until: int) -> None:
        if until < NEVER:
            # Work takes the processor, so the time for which it is stopped comes on top.
            working = ranks[self.at_work[ranks]]
            stopped = until - np.clip(self._frozen_until[working], self.clock.now, until)
            self.wake.set(working, self.wake.due[working] + stopped)
        self._frozen_until[ranks] = np.maximum(self._frozen_until[ranks], until)
        self.clock.last_thaw = max(self.clock.last_thaw, until)
        self.on_freeze(ranks, until)

    def thaw(self, ranks: Ints) -> None:
        """SIGCONT, just before a signal that ends them, and after the job has been observed."""
        self.clock.at(self.clock.now, Phase.CLOSE, lambda: self._frozen_until.put(ranks, 0))

    def rows(self, which: Mask) -> list[RankRow]:
        fates = np.where(self.lingering, _FATES.index("stuck"), self._fate)
        position = np.where(self._error < 0, self.position, self._error_position).astype(np.int64)
        position[fates == _FATES.index("completed")] = 0
        told = self.all[which]
        rows = []
        for _, erred_alike in split(told, self._error[told]):
            # One number for each place, fate and exit code. Exit codes span less than 512.
            key = (position[erred_alike] * len(_FATES) + fates[erred_alike]) * 512
            for _, ranks in split(erred_alike, key + self.exit_code[erred_alike]):
                rows.append(self._row(ranks, int(position[ranks[0]]), _FATES[fates[ranks[0]]]))
        return fold(rows)

    def _row(self, ranks: Ints, position: int, fate: Fate) -> RankRow:
        rank = int(ranks[0])
        error = self._errors[self._error[rank]] if self._error[rank] >= 0 else None
        return RankRow(
            ranks=set_of(ranks),
            fate=fate,
            symptom=error.symptom if error else None,
            exit_code=None if fate == "stuck" else int(self.exit_code[rank]),
            at_s=None if fate == "stuck" else seconds(self._fate_at[rank]),
            where=None if fate == "completed" else self.instructions[position].where,
            message=error.text(rank) if error else None,
        )

    def _run(self, ranks: Ints) -> None:
        ranks = keep(ranks, read(self.running, ranks))
        write(self.held, ranks, False)
        self.on_wake(ranks)

    def _seal(self, ranks: Ints, fate: Fate, exit_code: int) -> None:
        if ranks.size:
            self.running[ranks] = self.threads_run[ranks] = False
            self.wake.clear(ranks)
            self._fate[ranks] = _FATES.index(fate)
            self._fate_at[ranks] = self.last_end = self.clock.now
            self.exit_code[ranks] = exit_code
            self.on_leave(ranks)

    def _vanish(self, ranks: Ints) -> None:
        if (lingered := ranks[self.lingering[ranks]]).size:
            self._fate_at[lingered[~self.have("raised")[lingered]]] = self.clock.now
            self.last_end = self.clock.now
        self.alive[ranks] = self.lingering[ranks] = self.threads_run[ranks] = False
        self.clock.forget(ranks, self.alive)
        self.on_exit(ranks)
