"""What preemptions, lost nodes and storage faults do in the model."""

import pytest

from hangsim import ScenarioError

TRAIN = """{op: loop, times: 3, body: [
    {op: work, name: step, takes: 2s}, {op: all_reduce}, {op: checkpoint, takes: 4s}]}"""
RESTARTING = {
    "stack__launcher": "torchrun",
    "stack__max_restarts": 1,
    "stack__rendezvous": "c10d",
    "stack__env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
}


def test_signal_ends_the_rank_with_its_number(play):
    run = play(TRAIN, "signal ranks=1 after=1s name=SIGUSR1")
    assert (run.rank(1).fate, run.rank(1).exit_code, run.culprits) == ("killed", -10, [1])


def test_frozen_rank_lasts_until_the_grace_is_over(play):
    run = play(TRAIN, "freeze ranks=1 after=1s", "signal ranks=1 after=2s grace=5s")
    assert (run.rank(1).exit_code, run.rank(1).at_s) == (-9, 7)


@pytest.mark.parametrize(("to", "restarts"), [("rank", 1), ("launcher", 0), ("all", 0)])
def test_torchrun_that_is_preempted_restarts_nothing(play, to, restarts):
    run = play(TRAIN, f"signal ranks=1 at=step nth=2 to={to}", **RESTARTING)
    assert (run.symptom, run.restarts) == ("killed", restarts)


def test_lost_node_takes_its_ranks_and_its_agent(play):
    cluster = {"nodes": 2, "ranks_per_node": 2}
    run = play(TRAIN, "node_loss ranks=2 at=step nth=2", cluster=cluster, **RESTARTING)
    assert (run.status, run.restarts, run.culprits) == ("failed", 0, [2, 3])
    assert [run.rank(rank).exit_code for rank in (2, 3)] == [-9, -9]


def test_torn_checkpoint_is_not_the_one_that_is_resumed(play):
    run = play(TRAIN, "torn_write ranks=1 nth=2 fraction=25%", **RESTARTING)
    killed = next(row for row in run.attempts[0].ranks if row.fate == "killed")
    assert (killed.at_s, killed.where) == (pytest.approx(9, abs=0.01), "checkpoint")
    assert run.ended_at_s - run.recovered_at_s == pytest.approx(12, abs=0.1)


def test_timed_storage_fault_waits_for_the_next_checkpoint(play):
    run = play(TRAIN, "disk_full ranks=1 after=3s")
    assert run.detected_at_s == pytest.approx(8, abs=0.01)
    assert "No space left on device" in run.message


@pytest.mark.parametrize("fault", ["storage_stall", "hold_gil at=step"])
def test_waits_are_late_or_for_good(play, fault):
    assert play(TRAIN, f"{fault} ranks=1 duration=3s").ended_at_s == pytest.approx(21, abs=0.01)
    assert play(TRAIN, f"{fault} ranks=1", stack__backend="gloo").rank(1).fate == "stuck"


@pytest.mark.parametrize(
    ("held", "env", "aborted_at_s"),
    [
        ("ranks=0", {}, 10 + 1 + 480),  # The monitor hears a peer's signal to dump.
        ("", {}, 3 * 480),  # Nobody signals, so it needs two looks to find the watchdog stuck.
        ("duration=100s", {}, 100 + 60),
        ("", {"TORCH_FR_BUFFER_SIZE": "0"}, 10 + 60),
    ],
)
def test_watchdog_needs_the_gil_to_print_a_stack(play, held, env, aborted_at_s):
    steps = "{op: all_reduce}, {op: all_reduce, wait: false}, {op: sync}"
    faults = ("kernel_hang ranks=3 at=all_reduce nth=2", f"hold_gil at=sync {held}")
    run = play(steps, *faults, stack__env=env)
    assert run.detected_at_s == pytest.approx(10, abs=1)
    assert (run.rank(0).fate, run.rank(0).at_s) == ("aborted", pytest.approx(aborted_at_s, abs=1))


def test_nan_changes_nothing_and_says_so(play):
    run = play(TRAIN, "nan ranks=1 at=all_reduce")
    assert run.status == "completed"
    assert any("no values" in note for note in run.notes)


@pytest.mark.parametrize(
    ("steps", "fault", "problem"),
    [
        ("{op: barrier}", "torn_write", "the program has none"),
        (TRAIN, "disk_full at=all_reduce", "Use at=checkpoint"),
        (TRAIN, "signal to=launcher", 'the launcher is "none"'),
        (TRAIN, "signal name=TREM", "not a signal that ends a process"),
        (TRAIN, "torn_write fraction=2", "from 0 to 1"),
    ],
)
def test_fault_with_nothing_to_strike_is_refused(play, steps, fault, problem):
    with pytest.raises(ScenarioError, match=problem):
        play(steps, fault)
