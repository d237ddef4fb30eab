"""Moves a job's clock, and wakes the threads whose time has come."""

import resource
import signal
import time
from collections.abc import Callable

from ...protocol.clock import SECOND, JobClock, Word
from .deadlines import Deadlines, TimedWait
from .holds import HoldLog
from .idleness import Hold, IdleCheck
from .pace import Pace

#: How long it goes on before the keeper has its turn.
_TURN_S = 0.02
#: It looks again after a share of the time for which the job has been busy, within these bounds.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.00002, 0.004
#: A wait that is about to end by itself needs no kick.
_SOON = SECOND // 5000
#: How much too new a file may look, on a kernel that stamps files only at each of its ticks.
_FILE_TIME_ERROR = SECOND
#: The lengths that `preload.c` takes for a thread's wait for the GIL.
_GIL_WAITS = range(4_900_001, 5_000_001)


class ClockController:
    """Jumps to the next deadline when the job is idle, and its keeper and supervisor are too."""

    def __init__(self, clock: JobClock, stamp_path: str) -> None:
        self._clock = clock
        self._words = clock.words
        self._deadlines = Deadlines(clock.words, stamp_path)
        self._check = IdleCheck()
        self._pace = Pace(self._deadlines.now())
        self._holds = HoldLog(clock)
        self._watchers: set[int] = set()
        self._calls = self._changes = 0
        self._has_news = True
        self._busy_since = time.monotonic()
        self._file_time = self._skipped_in_tick = 0
        self._words[Word.ASKED] = 1

    def run(self, has_input: Callable[[float], bool]) -> None:
        """Returns when the keeper has something to do.

        `has_input` waits up to so many seconds for a message or a signal to come to the keeper.
        """
        alarm = self._clock.take_alarm()
        if not self._words[Word.ANSWERED]:
            has_input(_LONGEST_PAUSE_S)  # The supervisor is still starting the job's processes.
            return
        _allow_many_files()
        turn_ends = time.monotonic() + _TURN_S
        while time.monotonic() < turn_ends and self._deadlines.now() < alarm:
            self._end_due_waits()
            hold, waits = self._look()
            if self._check.tree.changes != self._changes:
                self._note_comings_and_goings()
                break
            if has_input(0):
                break
            if hold is None and self._advance(waits, alarm):
                self._busy_since = time.monotonic()
                continue
            pause_s = (time.monotonic() - self._busy_since) / 4
            if pause_s < 0.001:
                time.sleep(max(pause_s, _SHORTEST_PAUSE_S))
            elif has_input(min(pause_s, _LONGEST_PAUSE_S)):
                break
        else:
            self._has_news |= self._deadlines.now() >= alarm
            return
        self._has_news = True

    def reading(self) -> dict[str, object]:
        """How the job stands: the timers that still run, and what holds the clock."""
        now, pace = self._deadlines.now(), self._pace
        timers = [
            (each.pid, each.tid, each.length / SECOND, (each.deadline - now) / SECOND)
            for each in self._living(self._deadlines.waits())
            # That signal is emulated NCCL's, and stands behind a timeout that is named anyway.
            if not (each.watches_until or each.signal == signal.SIGABRT or pace.is_routine(each))
        ]
        slack = pace.slack_since and (
            self._clock.time() - (now - pace.slack_since) / SECOND,
            pace.most_slack / SECOND,
        )
        return {"timers": timers, "holds": self._holds.rows(), "slack": slack}

    def _end_due_waits(self) -> None:
        pace, now = self._pace, self._deadlines.now()
        if self._words[Word.CALLS] != self._calls:
            self._calls = self._words[Word.CALLS]
            pace.note_call(now)
            self._holds.end()
            self._has_news = True
        soon = time.monotonic_ns() + _SOON
        due = [each for each in self._deadlines.waits() if pace.end_of(each) <= now]
        # First, so that a watcher that is woken waits for the round after this.
        self._has_news |= pace.plan_rounds(now)
        self._words[Word.NEXT_ROUND] = pace.next_round
        for wait in due:
            if wait.wakes_at > soon and not self._is_stopped(wait):
                self._deadlines.end(wait)
                self._check.suspect(wait)

    def _look(self) -> tuple[Hold | None, list[TimedWait]]:
        waits: list[TimedWait] = []
        hold = self._check.busy_suspect() or self._check.begin()
        if hold is None:
            waits = self._deadlines.waits()
            # Any thread may be waiting for the GIL, so that says nothing of what it is for.
            telling = [each for each in waits if each.length not in _GIL_WAITS]
            self._watchers -= {each.tid for each in telling}
            self._watchers |= {each.tid for each in telling if each.watches_until}
            hold = self._check.hold(waits, self._watchers)
        if hold is None:
            self._holds.end()
        elif not (hold.thread and hold.thread.tid in self._watchers) and self._holds.note(hold):
            self._pace.stir(self._deadlines.now())
        return hold, waits

    def _note_comings_and_goings(self) -> None:
        self._changes = self._check.tree.changes
        self._deadlines.release_dead()
        self._pace.stir(self._deadlines.now())

    def _advance(self, waits: list[TimedWait], keepers_alarm: int) -> bool:
        """In an idle job. False if there is something to wait for first."""
        words, pace = self._words, self._pace
        real_now = time.monotonic_ns()
        now = real_now + words[Word.OFFSET]
        pace.note_places(self._check.places, now)
        if pace.next_round <= now:
            return True
        if words[Word.ANSWERED] != words[Word.ASKED]:
            return False
        if self._has_news or now >= words[Word.SUPERVISOR_ALARM]:
            self._has_news = False
            words[Word.ASKED] += 1
            return False
        waits = self._living(waits)
        stop = pace.next_stop(waits, min(keepers_alarm, words[Word.SUPERVISOR_ALARM]), now)
        if stop <= now or any(each.wakes_at <= real_now for each in waits):
            return False
        if not self._mark_file_time(stop - now):
            return False
        self._deadlines.jump(stop - now, self._file_time)
        pace.note_jump([each for each in waits if pace.end_of(each) <= stop], stop)
        return True

    def _mark_file_time(self, by: int) -> bool:
        """Finds a time that tells files written before the jump from those written after it."""
        before = self._deadlines.file_time()
        is_same_tick = before == self._file_time
        self._skipped_in_tick = self._skipped_in_tick * is_same_tick + by
        self._file_time = self._deadlines.file_time()
        if self._file_time > before or self._skipped_in_tick <= _FILE_TIME_ERROR:
            return True
        while self._file_time == before:
            self._file_time = self._deadlines.file_time()
        self._skipped_in_tick = 0
        return self._check.tree.has_stood_still()

    def _living(self, waits: list[TimedWait]) -> list[TimedWait]:
        tree = self._check.tree
        return [it for it in waits if tree.thread(it.pid, it.tid) and not self._is_stopped(it)]

    def _is_stopped(self, wait: TimedWait) -> bool:
        thread = self._check.tree.thread(wait.pid, wait.tid)
        return thread is not None and thread.is_inert


def _allow_many_files() -> None:
    """It keeps three open for each thread. The job's processes have their own limit by now."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
