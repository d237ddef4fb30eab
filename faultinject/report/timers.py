"""What a Run says of time itself: the timeouts that were cut, and those that still run."""

from collections.abc import Iterator, Sequence
from math import isclose

from pydantic import BaseModel, ConfigDict

from hangsim.diagnosis import Wait
from hangsim.scenarios import RankSet, format_duration

from ..evidence.clock import RunClock
from ..evidence.process import Process
from ..evidence.reading import JobEvidence
from ..evidence.stacks import Frame, users_frame
from ..evidence.timers import ClockHold, RunningTimer
from ..protocol.profile import CARRIER_TIMEOUT_S
from ..protocol.record import group_name
from .experiment import Experiment
from .places import stack

_DAY_S = 86400
_MOST_NAMED = 3
#: A wait begins a moment after its deadline was worked out.
_SAME_TIMEOUT_S = 0.5
_CUT_SHORT = ("real deadline", "interrupt")
_HOLDS = {
    "running": "{who} kept running",
    "disk": "{who} waited for a disk",
    "outside": "{who} waited for {detail}, which is outside the job",
    "timer": "{who} had a timer that hangsim cannot move",
    "traffic": "the job was {detail}",
}


class TimeoutRow(BaseModel):
    """A timeout, at the value that it has in production."""

    model_config = ConfigDict(frozen=True)

    name: str
    value_s: float
    where: str | None
    """The `file:line` that set it, or that left it at its default."""

    @property
    def setting(self) -> str:
        return f", set at {self.where}" if self.where else ""


def capped(experiment: Experiment, evidence: JobEvidence) -> list[TimeoutRow]:
    """Each timeout that the cap cut."""
    if experiment.cap_s is None:
        return []
    processes = evidence.processes.values()
    rows = [row for process in processes for row in _asked(process, experiment)]
    calls = (call for process in processes for call in process.calls.values())
    if experiment.pause_s and any(call.group and "nccl" in call.group.backend for call in calls):
        rows.append(TimeoutRow(name="watchdog pause", value_s=experiment.pause_s, where=None))
    return [row for row in dict.fromkeys(rows) if row.value_s > experiment.cap_s]


def on_the_capped(rows: Sequence[TimeoutRow]) -> list[str]:
    return [
        f"{row.name} was capped; in production this waits {_length(row.value_s)}{row.setting}."
        for row in rows
    ]


class ClockReport:
    """Words what the keeper saw of a fast-forwarded job's clock."""

    def __init__(
        self, experiment: Experiment, evidence: JobEvidence, clock: RunClock, end: float
    ) -> None:
        self._experiment = experiment
        self._evidence = evidence
        self._reading = evidence.last_reading
        self._clock = clock
        self._end = end
        self._by_pid = {process.python.pid: process for process in evidence.processes.values()}

    def timers(self, stuck: Sequence[Wait]) -> list[TimeoutRow]:
        """Of a hung job, the shortest first."""
        if self._reading is None:
            return []
        rows = [
            self._row(timer)
            for timer in self._reading.timers
            if not isclose(timer.value_s, CARRIER_TIMEOUT_S, abs_tol=_SAME_TIMEOUT_S)
        ]
        # NCCL's watchdog waits for no deadline: it only looks at the clock.
        asked = [row for each in self._by_pid.values() for row in _asked(each, self._experiment)]
        for wait in stuck:
            timeout, real_s = wait.timeout, (self._clock.at(self._end) - wait.since_s)
            if timeout and not wait.unguarded and timeout.value_s > real_s:
                alike = (
                    it for it in asked if (it.name, it.value_s) == (timeout.name, timeout.value_s)
                )
                if not any(row.value_s == timeout.value_s for row in rows):
                    rows.append(
                        next(
                            alike,
                            TimeoutRow(name=timeout.name, value_s=timeout.value_s, where=None),
                        )
                    )
        return sorted(dict.fromkeys(rows), key=lambda row: row.value_s)

    def verdict(self, timers: Sequence[TimeoutRow]) -> str | None:
        """A sentence for a hung job's explanation."""
        if self._reading is None:
            return None
        said = []
        if holders := [each for each in self._reading.holds if each.is_current]:
            said.append(f"The clock could not jump: {self._holder(max(holders, key=_held_s))}.")
        if self._evidence.stopped and self._evidence.stopped[1] in _CUT_SHORT:
            said.append("The job was stopped by the wall clock, and might have gone on.")
        if said:
            return " ".join(said)
        named = [f"{_length(row.value_s)}{row.setting}" for row in timers[:_MOST_NAMED]]
        if len(timers) > _MOST_NAMED:
            named.append(f"{len(timers) - _MOST_NAMED} more")
        if len(timers) > 1:
            return f"The job is hung; the timers left are {'; '.join(named)}."
        return f"The job is hung; the only timer left is {named[0]}." if timers else None

    def notes(self, real_s: float) -> Iterator[str]:
        if self._reading is None:
            return
        skipped, took = _length(self._evidence.clock.skipped_s), format_duration(real_s)
        yield f"Fast-forward skipped {skipped} of waiting, and the run took {took}."
        longest: dict[str, float] = {}
        for hold in sorted(
            filter(self._is_notable, self._reading.holds), key=_held_s, reverse=True
        ):
            longest.setdefault(self._holder(hold), hold.held_s)
        for holder, held_s in list(longest.items())[:_MOST_NAMED]:
            yield f"The clock kept to real speed for {format_duration(held_s)}, as {holder}."
        if self._reading.slack:
            since, most_s = self._reading.slack
            yield (
                f"From {format_duration(self._clock.at(since))} on, the job's own loops of short "
                f"waits were woken late, by up to {format_duration(most_s)}. One that counts its "
                "sleeps, or beats faster than that, did not keep time."
            )

    def _is_notable(self, hold: ClockHold) -> bool:
        """That a process has to start up is not."""
        if hold.is_current or hold.kind not in ("running", "disk"):
            return True
        process = self._by_pid.get(hold.pid)
        return (
            process is not None
            and any(call.began <= hold.since + _SAME_TIMEOUT_S for call in process.calls.values())
            and hold.since + hold.held_s < (process.life.leaving or float("inf"))
        )

    def _holder(self, hold: ClockHold) -> str:
        process = self._by_pid.get(hold.pid)
        who = f"the process {hold.name or hold.pid}"
        where = None
        if process:
            known = process.threads.get(hold.tid)
            name = known.name if known else hold.name or hold.tid
            rank = RankSet([self._experiment.reported(process.rank)]).label
            who = f"{rank}'s main thread" if hold.tid == hold.pid else f"{rank}'s thread {name}"
            where = self._place(process, hold.tid) if hold.is_current else None
        return _HOLDS[hold.kind].format(
            who=f"{who}, at {where}," if where else who, detail=hold.detail
        )

    def _row(self, timer: RunningTimer) -> TimeoutRow:
        process, value_s = self._by_pid.get(timer.pid), timer.value_s / self._clock.scale
        if process is None:
            return TimeoutRow(
                name="a wait outside the ranks", value_s=round(value_s, 1), where=None
            )
        alike = [
            row
            for row in _asked(process, self._experiment)
            if isclose(row.value_s, value_s, abs_tol=_SAME_TIMEOUT_S / self._clock.scale)
        ]
        thread = process.threads.get(timer.tid)
        frames = stack(process, self._end) if timer.tid == timer.pid else thread and thread.stack
        is_torchs = not frames or any("/torch/distributed/" in frame.file for frame in frames[:4])
        if alike and is_torchs:
            open_calls = [call for call in process.calls.values() if call.is_open(self._end)]
            names = [group_name(it.group.members, it.group.key) for it in open_calls if it.group]
            return min(reversed(alike), key=lambda row: row.name not in names)
        name = thread.name if thread and timer.tid != timer.pid else "wait"
        return TimeoutRow(
            name=name, value_s=round(value_s, 1), where=self._place(process, timer.tid)
        )

    def _place(self, process: Process, tid: int) -> str | None:
        if tid == process.python.pid:
            return _place_in(stack(process, self._end), process, self._experiment)
        thread = process.threads.get(tid)
        return thread and _place_in(thread.stack, process, self._experiment)


def _asked(process: Process, experiment: Experiment) -> Iterator[TimeoutRow]:
    scale = experiment.script.time_scale if experiment.script else 1.0
    for name, value_s, frames in process.timeouts:
        yield TimeoutRow(
            name=name, value_s=value_s / scale, where=_place_in(frames, process, experiment)
        )


def _place_in(frames: Sequence[Frame], process: Process, experiment: Experiment) -> str | None:
    frame = None if experiment.script else users_frame(frames, process.python.folders)
    return frame and frame.place


def _held_s(hold: ClockHold) -> float:
    return hold.held_s


def _length(seconds: float) -> str:
    days = f"{seconds / _DAY_S:,.1f}".removesuffix(".0")
    return f"{days} days" if seconds >= 2 * _DAY_S else format_duration(seconds)
