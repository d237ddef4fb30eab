"""When waits end, and how many jumps that takes, for jobs that do nothing but sleep."""

import pytest

from hangsim.faultinject.keeper.clock.deadlines import TimedWait
from hangsim.faultinject.keeper.clock.pace import Pace
from hangsim.faultinject.protocol.clock import NEVER, SECOND

DAY = 86400


class SleepingJob:
    """Each thread is a generator, which yields the seconds that it sleeps for."""

    def __init__(self):
        self.jumps = 0
        self._now = SECOND
        self._waits = {}

    def time(self):
        return self._now / SECOND - 1

    def play(self, main, *daemons):
        pace, threads = Pace(self._now), [main, *daemons]
        due = range(len(threads))
        while all(self._sleep(tid, next(threads[tid], None)) for tid in due):
            waits = list(self._waits.values())
            pace.plan_rounds(self._now)
            pace.note_places({it.tid: (it.tid, it.length) for it in waits}, self._now)
            pace.plan_rounds(self._now)
            self._now = pace.next_stop(waits, NEVER, self._now)
            ended = [it for it in waits if pace.end_of(it) <= self._now]
            pace.note_jump(ended, self._now)
            due = [it.tid for it in ended]
            self.jumps += 1

    def _sleep(self, tid, seconds):
        length = round((seconds or 0) * SECOND)
        self._waits[tid] = TimedWait(0, tid, 1, self._now + length, length, 0, 0, 0, 0)
        return seconds


def polling(period_s, after_s=None):
    if after_s:
        yield after_s
    while True:
        yield period_s


def watching(job, period_s, for_s):
    until = job.time() + for_s
    while job.time() < until:
        yield period_s


def test_the_same_loop_in_eight_ranks_costs_as_much_as_in_one():
    job = SleepingJob()

    job.play(iter([0.1] * 6000), *(polling(0.1, after_s=rank / 81) for rank in range(1, 8)))

    assert job.time() == pytest.approx(600, abs=1)
    assert job.jumps < 6200


@pytest.mark.parametrize("period_s", [0.013, 0.07, 0.11, 0.9, 5])
def test_loop_that_counts_its_sleeps_keeps_time_beside_one_of_another_period(period_s):
    job = SleepingJob()

    job.play(iter([0.1] * 600), polling(period_s))

    assert 60 <= job.time() <= 61


def test_day_of_polling_takes_a_hundredth_of_its_wakings():
    job = SleepingJob()

    job.play(watching(job, 0.1, DAY), polling(0.05), polling(5))

    assert job.time() == pytest.approx(DAY, rel=0.01)
    assert job.jumps < DAY * 20 / 100


def test_day_of_a_dataloaders_polling_takes_a_fifth_of_its_wakings():
    job = SleepingJob()

    job.play(iter([DAY]), polling(5), polling(5, after_s=0.1), polling(10))

    assert job.time() == DAY
    assert job.jumps < DAY / 5 / 5


def test_loop_that_counts_minutes_keeps_time_all_day():
    job = SleepingJob()

    job.play(iter([60] * 1440))

    assert job.time() == DAY


def test_loop_that_times_a_grace_after_a_long_wait_is_right_to_a_second():
    def timeout_and_grace():
        yield 7200
        yield from watching(job, 0.05, 30)

    job = SleepingJob()

    job.play(timeout_and_grace(), polling(0.1))

    assert job.time() == pytest.approx(7230, abs=1)


def test_loop_looks_once_more_before_a_timer_that_is_due_just_after_it():
    def watchdog():
        yield from watching(job, 0.1, 7199)
        order.append("watchdog")
        yield DAY

    def timeout():
        yield 7200
        order.append("timeout")

    job, order = SleepingJob(), []

    job.play(timeout(), watchdog())

    assert order == ["watchdog", "timeout"]
