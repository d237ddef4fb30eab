"""Says when each of a job's waits is to end. That sets how many jumps an idle hour takes.

Every jump costs up to a millisecond, so loops of short waits cannot all be played for a day.

- A *watcher* only looks for what others have done: gloo's thread, torchrun's monitor, and hangsim's
  own threads. They are woken together, in rounds: at once when anything stirs, and then ever less
  often.
- A *loop* is a wait that has run out many times. It has a little *leeway* to share a jump with
  others, so that the same loop in every rank costs no more than one. Only when the job has used up
  its exact jumps without making a call are loops woken in rounds too. Those are apart by a small
  share of the time since anything new happened, such as the start of a loop that times something.
- Any other wait ends on time.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from ...protocol.clock import NEVER, SECOND
from .deadlines import TimedWait

_MILLISECOND = SECOND // 1000
_FIRST_ROUND = 10 * _MILLISECOND
_ROUND_GROWTH = 2
#: Enough for ten minutes at 10 Hz. Slow loops, such as a DataLoader's, get fewer after some hours.
_EXACT_JUMPS, _FEWER_EXACT_JUMPS, _SOME_HOURS = 6500, 2000, 3 * 3600 * SECOND
#: A loop may be late by its time divided by this, or by `_LOOP_SLACK` if that is more.
_LOOP_SHARE = 200
_LOOP_SLACK = SECOND // 4
#: How often a wait must have run out to be no news any more, and to be a loop's.
_FAMILIAR, _LOOPING = 2, 10


class Pace:
    """Knows what is routine in a job since its last call, and what is news."""

    def __init__(self, now: int) -> None:
        #: When the watchers are woken next.
        self.next_round = now
        #: Since when loops have been woken late, and the most by which one was.
        self.slack_since: int | None = None
        self.most_slack = 0
        self._stirred = self._surprised = self._called = now
        self._next_loop_round = 0
        self._jumps = 0
        self._places: dict[int, Hashable] = {}
        self._timeouts: Counter[Hashable] = Counter()
        self._seen: set[Hashable] = set()
        #: How much of its leeway each loop has used. It comes back as the loop goes on.
        self._behind: Counter[Hashable] = Counter()

    def note_call(self, now: int) -> None:
        self._called, self._jumps, self._next_loop_round = now, 0, 0
        self._timeouts.clear()
        self._seen.clear()
        self._surprise(now)

    def stir(self, now: int) -> None:
        self._stirred = now
        self.next_round = min(self.next_round, now)

    def note_places(self, places: dict[int, Hashable], now: int) -> None:
        """Takes where each thread waits, by its id. One that is somewhere new is news."""
        self._places = places
        if not self._seen.issuperset(places.values()):
            self._seen.update(places.values())
            self._surprise(now)

    def end_of(self, wait: TimedWait) -> int:
        if wait.watches_until:
            # Its first look after any news is nearly on time, as it would really be.
            has_missed_news = wait.deadline - wait.length <= self._stirred
            latest = wait.deadline + 2 * _FIRST_ROUND if has_missed_news else NEVER
            return max(wait.deadline, min(self.next_round, wait.watches_until, latest))
        return (
            max(wait.deadline, self._next_loop_round) if self._is_in_rounds(wait) else wait.deadline
        )

    def next_stop(self, waits: list[TimedWait], limit: int, now: int) -> int:
        """How far the clock may go, with nothing in between that would have acted sooner."""
        if self._next_loop_round:
            # Loops look once more before a timer, since what they wait for may be due before it.
            timers = (each.deadline for each in waits if self._is_timer(each))
            last_look = min(limit, min(timers, default=NEVER)) - 2 * _MILLISECOND
            if last_look > now:
                self._next_loop_round = min(self._next_loop_round, last_look)
        ends = [(self.end_of(each), self._leeway(each)) for each in waits]
        stop = min(limit, self.next_round, *map(sum, ends))
        return max((end for end, leeway in ends if leeway and end < stop), default=stop)

    def note_jump(self, ended: Iterable[TimedWait], now: int) -> None:
        own = [each for each in ended if not each.watches_until]
        self._jumps += bool(own)
        for wait in own:
            place, late = self._place(wait), now - wait.deadline
            if self._is_in_rounds(wait):
                self.slack_since = self.slack_since or now
                self.most_slack = max(self.most_slack, late)
            else:
                behind = self._behind[place] + late - wait.length // _LOOP_SHARE
                self._behind[place] = max(behind, 0)
            self._timeouts[place] += 1
            if not self.is_routine(wait):
                self._surprise(now)

    def plan_rounds(self, now: int) -> bool:
        """Once the waits that were due have been ended. True if the watchers' were among them."""
        exact_jumps = _EXACT_JUMPS if now < self._called + _SOME_HOURS else _FEWER_EXACT_JUMPS
        if self._jumps >= exact_jumps and now >= self._next_loop_round:
            self._next_loop_round = now + max((now - self._surprised) // _LOOP_SHARE, _LOOP_SLACK)
        if now < self.next_round:
            return False
        self.next_round = now + max(_FIRST_ROUND, (now - self._stirred) * _ROUND_GROWTH)
        return True

    def is_routine(self, wait: TimedWait) -> bool:
        """Whether the same wait has run out before, and nothing came of it."""
        return self._timeouts[self._place(wait)] > _FAMILIAR

    def _place(self, wait: TimedWait) -> Hashable:
        return (wait.pid, wait.signal) if wait.signal else self._places.get(wait.tid)

    def _surprise(self, now: int) -> None:
        self._surprised = now
        self._next_loop_round = min(self._next_loop_round, now + _LOOP_SLACK)
        self.stir(now)

    def _leeway(self, wait: TimedWait) -> int:
        if self._next_loop_round or wait.watches_until or not self._is_loop(wait):
            return 0
        return max(0, min(wait.length, _LOOP_SLACK - self._behind[self._place(wait)]))

    def _is_loop(self, wait: TimedWait) -> bool:
        return self._timeouts[self._place(wait)] >= _LOOPING

    def _is_in_rounds(self, wait: TimedWait) -> bool:
        return bool(self._next_loop_round) and self._is_loop(wait)

    def _is_timer(self, wait: TimedWait) -> bool:
        return not (wait.watches_until or self._is_in_rounds(wait))
