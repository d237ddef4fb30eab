import pytest

TRAIN = """{op: loop, times: 10, body: [
    {op: work, name: step, takes: 1s}, {op: all_reduce}, {op: checkpoint}]}"""
KILL = "kill ranks=1 at=step nth=8"
TORCHRUN = {"stack__launcher": "torchrun"}
TWO_NODES = {"cluster__nodes": 2, "cluster__ranks_per_node": 4}


def fates(run):
    return [run.rank(rank).fate for rank in range(run.world_size)]


def test_torchrun_stops_its_own_node_and_does_not_tell_the_other(play):
    run = play(TRAIN, KILL, **TORCHRUN, **TWO_NODES)
    assert run.symptom == "killed"
    assert fates(run) == ["terminated", "killed", "terminated", "terminated"] + ["aborted"] * 4
    assert run.rank(4).at_s > run.rank(0).at_s + 60


def test_c10d_agents_fail_when_the_host_of_their_rendezvous_is_gone(play):
    run = play(TRAIN, KILL, stack__rendezvous="c10d", **TORCHRUN, **TWO_NODES)
    assert run.rank(4).fate == "terminated"
    assert run.ended_at_s < 8


def test_frozen_rank_is_killed_after_the_grace(play):
    run = play(TRAIN, KILL, "freeze ranks=2 at=step nth=8", **TORCHRUN)
    assert (run.rank(2).fate, run.rank(2).exit_code) == ("terminated", -9)
    assert run.rank(2).at_s == pytest.approx(37.1)


def test_deepspeed_kills_one_rank_after_another(play):
    run = play(TRAIN, KILL, "freeze ranks=0,2 at=step nth=8", stack__launcher="deepspeed")
    assert run.ended_at_s == pytest.approx(8 + 60)


def test_exit_barrier_keeps_the_store_for_a_slower_node_only_so_long(play):
    steps = "{op: work, takes: 6m, ranks: 4-7}, {op: store_set, key: done, ranks: 4-7}"
    assert play(steps, **TORCHRUN, **TWO_NODES).symptom == "store_lost"
    assert play(steps, timeouts__exit_barrier="7m", **TORCHRUN, **TWO_NODES).status == "completed"


def test_srun_lets_the_rest_run_on_unless_told_otherwise(play):
    assert play(TRAIN, KILL, stack__launcher="slurm").rank(0).fate == "aborted"
    run = play(TRAIN, KILL, stack__launcher="slurm", stack__env={"SLURM_KILL_BAD_EXIT": 1})
    assert (run.rank(0).fate, run.symptom) == ("terminated", "killed")


def test_time_limit_ends_a_silent_hang_and_blames_nobody_in_a_healthy_job(play):
    run = play(TRAIN, "hang ranks=2 at=step", stack__launcher="slurm", timeouts__job="1h")
    assert (run.symptom, run.culprits, run.ended_at_s) == ("killed", [2], 3600)
    run = play(TRAIN, stack__launcher="slurm", timeouts__job=5.5)
    assert (run.status, run.symptom, run.culprits) == ("failed", "killed", [])


@pytest.mark.parametrize(
    ("ending", "ended_s"),
    [({"stack__env": {"SLURM_KILL_BAD_EXIT": 1}}, 7), ({"timeouts__job": 9}, 9)],
    ids=["bad exit", "time limit"],
)
def test_slurm_continues_a_frozen_rank_so_that_it_needs_no_grace(play, ending, ended_s):
    run = play(TRAIN, KILL, "freeze ranks=2 at=step nth=8", stack__launcher="slurm", **ending)
    assert (run.rank(2).fate, run.rank(2).exit_code) == ("terminated", -15)
    assert run.rank(2).at_s == pytest.approx(ended_s, abs=0.01)


def test_srun_with_wait_kills_the_rest_after_even_a_clean_exit(play):
    steps = "{op: work, name: save, takes: 5m, ranks: 0}"
    run = play(steps, stack__launcher="slurm", stack__env={"SLURM_WAIT": 60})
    assert fates(run) == ["terminated"] + ["completed"] * 3
    assert (run.symptom, run.rank(0).exit_code, run.ended_at_s) == ("killed", -9, 60.5)
    assert play(steps, stack__launcher="slurm").status == "completed"


def test_torchruns_shutdown_timeout_does_not_shorten_the_grace_after_a_failure(play):
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1}
    run = play(TRAIN, KILL, "freeze ranks=2 at=step nth=8", stack__env=env, **TORCHRUN)
    assert run.rank(2).at_s == pytest.approx(37.1)
    assert "always get 30s" in run.notes[0]


def test_timeline_keeps_apart_ranks_that_abort_minutes_apart(play):
    steps = "{op: barrier}, {op: work, takes: 5m, ranks: 2-3}, {op: barrier, name: second}"
    run = play(steps, "hang ranks=0 at=second", stack__torch="2.4")
    aborts = [(int(each.at_s), str(each.ranks)) for each in run.timeline if "aborted" in each.text]
    assert aborts[:2] == [(10, "1"), (310, "2-3")]
