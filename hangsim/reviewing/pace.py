"""How a healthy job's time divides into start-up, training and checkpoints."""

from collections import Counter
from collections.abc import Sequence

from hangsim.scenarios import Step, format_duration
from hangsim.scenarios.steps import Checkpoint, Loop, Spread, Work
from hangsim.simulator.studies.itinerary import Stop
from hangsim.simulator.studies.odds.laws import Law

from .health import Health

_SHARE_OF_A_TRAINING_LOOP = 0.1
_INSTANT_S = 1e-9


class Pace:
    """As a rank that writes checkpoints sees it. Training is all the time that is not the others.

    With `in_the_mean`, random durations count as what waiting for the slowest rank makes of them.
    """

    def __init__(self, health: Health, *, in_the_mean: bool) -> None:
        self._writer = health.itinerary.writer
        self._in_the_mean = in_the_mean
        stops = [stop for stop in health.itinerary.stops if stop.ends]
        self._stops = {id(stop.step): stop for stop in stops}
        self.training_from = self._first_loop(stops)
        """The place in `program` at which start-up ends."""
        early = [stop for stop in stops if int(stop.path[1]) < self.training_from]
        later = stops[len(early) :]
        self.saves = [stop for stop in later if isinstance(stop.step, Checkpoint)]
        self.steps = [stop for stop in later if not isinstance(stop.step, Checkpoint)]
        self.start_up_s = sum(map(self._total_s, early))
        self._start_up_at_medians_s = sum(map(self.spent_s, early))
        pauses_s = sum(self._total_s(stop) for stop in self.saves if not _is_async(stop))
        at_medians_s = max(_INSTANT_S, sum(map(self.spent_s, self.steps)))
        self.training_s = at_medians_s
        if in_the_mean and health.odds:
            all_but_s = health.odds.mean_length_s - self.start_up_s - pauses_s
            self.training_s = max(at_medians_s, all_but_s)
        self._slowdown = self.training_s / at_medians_s

        self._unsaved_s: dict[Stop, float] = {}
        self._follow(health.scenario.program[self.training_from :], 0.0)
        mean_s = sum(
            self.spent_s(stop) / at_medians_s * (self._unsaved_s[stop] + self.length_s(stop) / 2)
            for stop in self.steps
        )
        self.interval_s = max(_INSTANT_S, 2 * mean_s)
        """Training between two checkpoints. If that varies, the even one that loses as much."""
        self.pause_s = pauses_s * self.interval_s / self.training_s
        visits = sum(stop.visits for stop in self.saves)
        self.write_s = sum(
            stop.visits / visits * self._slowest_s(stop) for stop in self.saves if _is_async(stop)
        )
        """How long a checkpoint is in the background before it can be used."""

    @property
    def start_up(self) -> str:
        """In words, which say why it is longer than its steps' medians."""
        mean = format_duration(self.start_up_s)
        if self.start_up_s <= 1.1 * self._start_up_at_medians_s:
            return mean
        medians = format_duration(self._start_up_at_medians_s)
        return f"{mean} (the mean for the slowest rank; {medians} at the medians)"

    def spent_s(self, stop: Stop) -> float:
        return stop.spent_s[self._writer]

    def length_s(self, stop: Stop) -> float:
        """Of one visit to a step of training."""
        return self._slowdown * self.spent_s(stop) / stop.visits

    def work_lost_s(self, stop: Stop) -> float:
        """The training since the last usable checkpoint, in the mean over the step's visits."""
        return self._unsaved_s[stop] + self.write_s if stop in self._unsaved_s else 0.0

    def _first_loop(self, stops: list[Stop]) -> int:
        """The first that saves checkpoints, or takes a good part of the time."""
        looped = [stop for stop in stops if stop.visits > 1]
        spent_s: Counter[int] = Counter()
        for stop in looped:
            spent_s.update({int(stop.path[1]): self.spent_s(stop)})
        least_s = _SHARE_OF_A_TRAINING_LOOP * max(spent_s.values(), default=0)
        saving = [int(stop.path[1]) for stop in looped if isinstance(stop.step, Checkpoint)]
        return min([*saving, *(at for at, each in spent_s.items() if each >= least_s)], default=0)

    def _follow(self, steps: Sequence[Step], unsaved_s: float) -> float:
        """Notes the mean unsaved work at each step, and returns what there is after the last."""
        for step in steps:
            if isinstance(step, Loop) and step.times:
                after_one_s = self._follow(step.body, 0.0)
                if self._follow(step.body, 1.0) == after_one_s:
                    # It saves a checkpoint, so every pass but the first starts alike.
                    self._follow(step.body, after_one_s + (unsaved_s - after_one_s) / step.times)
                    unsaved_s = after_one_s
                else:
                    self._follow(step.body, unsaved_s + (step.times - 1) / 2 * after_one_s)
                    unsaved_s += step.times * after_one_s
            elif stop := self._stops.get(id(step)):
                self._unsaved_s[stop] = unsaved_s
                unsaved_s = 0.0 if isinstance(step, Checkpoint) else unsaved_s + self.length_s(stop)
        return unsaved_s

    def _total_s(self, stop: Stop) -> float:
        takes = stop.step.takes if isinstance(stop.step, Work | Checkpoint) else None
        more_s = self._slowest_s(stop) - takes.median if isinstance(takes, Spread) else 0.0
        return self.spent_s(stop) + stop.visits * more_s

    def _slowest_s(self, stop: Stop) -> float:
        """The mean of the longest of its ranks' durations, found without drawing any."""
        assert isinstance(stop.step, Work | Checkpoint)
        takes = stop.step.takes
        if not isinstance(takes, Spread):
            return takes
        if not (self._in_the_mean and takes.sigma):
            return takes.median
        return Law.greatest([(Law.log_normal(takes.median, takes.sigma), len(stop.runners))]).mean


def _is_async(stop: Stop) -> bool:
    return isinstance(stop.step, Checkpoint) and stop.step.is_async
