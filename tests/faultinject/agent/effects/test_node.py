"""Preemptions, and the loss of a node."""

import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from hangsim.faults import Freeze, HoldGil, Kill, NodeLoss, Signal

THIRD = {"ranks": 1, "at": "all_reduce", "nth": 3}


def trainer(handles=None, heeds=True):
    """Returns the step at which all ranks agreed to stop."""

    def train():
        asked = []
        if handles:
            signal.signal(handles, lambda *_: asked.append(1))
        dist.init_process_group("gloo")
        for step in range(1000):
            flag = torch.tensor([len(asked) * heeds])
            dist.all_reduce(flag)
            if flag.item():
                dist.destroy_process_group()
                return step
            time.sleep(0.05 if heeds else 5)
        return None

    return train


def test_signal_ends_a_rank_that_does_not_handle_it(faultinject):
    run = faultinject.run(trainer(), faults=[Signal(**THIRD)])

    run.expect(status="failed", symptom="peer_lost", culprits=[1])
    assert (run.rank(1).fate, run.rank(1).exit_code) == ("killed", -15)


def test_handler_runs_before_the_call(faultinject):
    run = faultinject.run(trainer(signal.SIGUSR1), faults=[Signal(**THIRD, name="usr1", grace=30)])

    run.expect(status="completed", symptom=None, culprits=[])
    assert run.results == [3, 3]


def test_rank_that_outstays_its_grace_is_killed(faultinject):
    fault = Signal(**THIRD, grace="30s")
    run = faultinject.run(trainer(signal.SIGTERM, heeds=False), faults=[fault], fast_forward=True)

    assert (run.rank(1).fate, run.rank(1).exit_code) == ("killed", -9)
    assert run.rank(1).at_s - run.faults[0].fired_at_s >= 30


def test_signal_to_all_reaches_the_other_ranks_of_the_node(faultinject):
    run = faultinject.run(trainer(), faults=[Signal(**THIRD, to="all")])

    assert [run.rank(rank).exit_code for rank in (0, 1)] == [-15, -15]


def test_signal_to_a_launcher_that_is_not_there_says_so(faultinject):
    with pytest.raises(AssertionError, match="the rank has no launcher"):
        faultinject.run(lambda: dist.init_process_group("gloo"), faults=[Signal(to="launcher")])


def test_torchrun_passes_its_signal_on_and_restarts_nothing(faultinject):
    fault = Signal(**THIRD, to="launcher")
    run = faultinject.run(trainer(), launcher="torchrun", max_restarts=1, faults=[fault])

    run.expect(status="failed", restarts=0, symptom="killed")
    assert run.rank(0).fate == "terminated"


def test_lost_node_takes_its_torchrun_with_it(faultinject):
    run = faultinject.run(
        trainer(), launcher="torchrun", max_restarts=1, faults=[NodeLoss(**THIRD)]
    )

    run.expect(status="failed", restarts=0, symptom=None, culprits=[0, 1])
    assert [run.rank(rank).exit_code for rank in (0, 1)] == [-9, -9]


@pytest.mark.parametrize("halt", [Freeze, HoldGil])
@pytest.mark.parametrize("blow", [Kill, NodeLoss, partial(Signal, grace="1m")])
def test_timed_blow_from_outside_reaches_a_rank_that_stands_still(faultinject, halt, blow):
    faults = [halt(**THIRD), blow(ranks=1, after="5m")]
    run = faultinject.run(trainer(), faults=faults, fast_forward=True)

    assert run.rank(1).fate == "killed"
    assert run.faults[1].fired_at_s == pytest.approx(300, abs=60)


def test_timed_signal_comes_once_to_a_rank_that_has_thawed_by_then(faultinject):
    def count_signals():
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(600)
        return len(got)

    faults = [
        Freeze(ranks=1, at="barrier", duration="1m"),
        Signal(ranks=1, name="USR1", after="5m", repeat=True),
    ]
    assert faultinject.run(count_signals, faults=faults, fast_forward=True).results == [0, 1]
