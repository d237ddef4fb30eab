"""State decides whether a loop is skipped without anybody's listing it."""

import dataclasses
import gc
import types

import numpy as np
import pytest

from hangsim import load
from hangsim.simulator.job import Job, Start
from hangsim.simulator.program.triggers import FaultHistory
from hangsim.simulator.program.watcher import Watcher
from hangsim.simulator.time.clock import Clock, Phase, Timer
from hangsim.simulator.time.snapshot import Snapshot
from hangsim.simulator.time.state import Counts, Part

FIRST = np.array([0])


class Newcomer(Part):
    def __init__(self, clock, size):
        super().__init__(clock)
        self.flags = np.zeros(size, np.bool_)
        self.by_name = {"a": np.zeros(size, np.int64)}
        self.number = 0
        self.log = []
        self.calls = np.zeros(size, np.int64)

    def moving(self):
        return [Counts(self.calls)]


def one_iteration_later(size, change=lambda part: None):
    clock = Clock(0, size, horizon=1005)
    part, wake = Newcomer(clock, size), Timer(clock, size, Phase.RUN, lambda _: None)
    wake.set(FIRST, 10)
    snapshot = Snapshot(clock)
    clock.now = 10
    wake.set(FIRST, 20)
    part.calls += 3
    change(part)
    return snapshot.repetition(), part, wake


@pytest.mark.parametrize("size", [2, 10_000])
def test_loop_that_repeats_is_moved_on_up_to_the_horizon(size):
    repetition, part, wake = one_iteration_later(size)
    repetition.skip(part.clock)
    assert (wake.due[0], part.calls[-1]) == (1010, 300)


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize(
    "change",
    [
        lambda part: part.flags.put(1, True),
        lambda part: part.by_name["a"].put(1, 7),
        lambda part: setattr(part, "number", 1),
        lambda part: setattr(part, "added", 1),
        lambda part: part.log.append("line"),
        lambda part: part.clock.at(500, Phase.ERROR, print),
    ],
)
def test_any_change_that_nobody_declared_keeps_a_loop_from_being_skipped(size, change):
    assert one_iteration_later(size, change)[0] is None


def objects_of(job):
    """The simulator's objects that a job leads to, through containers and closures too."""
    found, pending = {}, [job]
    while pending:
        each = pending.pop()
        if id(each) not in found and not isinstance(each, type | types.ModuleType):
            found[id(each)] = each
            is_function = isinstance(each, types.FunctionType)
            pending += (each.__closure__ or ()) if is_function else gc.get_referents(each)
    return [each for each in found.values() if "hangsim.simulator" in str(type(each).__module__)]


def keeps_arrays(each):
    values = getattr(each, "__dict__", {}).values()
    return any(isinstance(value, np.ndarray) and value.flags.writeable for value in values)


def test_everything_in_a_job_that_keeps_arrays_is_a_part():
    scenario = load("elastic-restart", {"stack.env.TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    histories = [FaultHistory(fault, scenario) for fault in scenario.faults]
    job = Job(scenario, histories, Start.first(scenario), Watcher(), shortcuts=True)
    job.run()
    keepers = [each for each in objects_of(job) if keeps_arrays(each)]
    unregistered = {
        type(each).__name__
        for each in keepers
        if not (isinstance(each, Part | Timer) or dataclasses.is_dataclass(each))
    }
    # `Ranks` holds the clock's one array too. A fault's history outlives the attempt, and changes
    # only when `Faults` does.
    assert unregistered == {"Clock", "FaultHistory"}
