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


def test_restart_resumes_after_the_last_checkpoint(play):
    run = play(TRAIN, KILL, stack__max_restarts=1, **TORCHRUN)
    assert (run.status, run.restarts, run.culprits) == ("completed", 1, [1])
    assert run.recovered_at_s == run.attempts[0].ended_at_s == pytest.approx(7.1)
    assert run.ended_at_s == pytest.approx(7.1 + 3, abs=0.01)


def test_restart_without_a_checkpoint_starts_over(play):
    run = play(TRAIN.replace(", {op: checkpoint}", ""), KILL, stack__max_restarts=1, **TORCHRUN)
    assert run.ended_at_s == pytest.approx(7.1 + 10, abs=0.01)


def test_repeating_fault_uses_up_the_restarts(play):
    run = play(TRAIN, "kill ranks=1 at=step nth=2 repeat=true", stack__max_restarts=2, **TORCHRUN)
    assert (run.status, run.restarts, len(run.attempts)) == ("failed", 2, 2)


def test_stock_gloo_restart_dials_old_addresses_and_the_note_names_the_remedy(play):
    gloo = {"stack__backend": "gloo", "stack__max_restarts": 1, **TORCHRUN}
    run = play(TRAIN, KILL, **gloo)
    assert (run.status, run.rank(0).symptom) == ("failed", "network_error")
    assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in run.notes[0]
    remedy = {"stack__rendezvous": "c10d", "stack__env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}}
    assert play(TRAIN, KILL, **gloo, **remedy).status == "completed"
    assert play(TRAIN, KILL, **gloo, stack__keys_per_attempt=True).status == "completed"


def test_srun_lets_the_rest_run_on_unless_told_otherwise(play):
    assert play(TRAIN, KILL, stack__launcher="slurm").rank(0).fate == "aborted"
    run = play(TRAIN, KILL, stack__launcher="slurm", stack__env={"SLURM_KILL_BAD_EXIT": 1})
    assert (run.rank(0).fate, run.symptom) == ("terminated", "killed")


def test_time_limit_ends_a_silent_hang_and_blames_nobody_in_a_healthy_job(play):
    run = play(TRAIN, "hang ranks=2 at=step", stack__launcher="slurm", timeouts__job="1h")
    assert (run.symptom, run.culprits, run.ended_at_s) == ("killed", [2], 3600)
    run = play(TRAIN, stack__launcher="slurm", timeouts__job=5.5)
    assert (run.status, run.symptom, run.culprits) == ("failed", "killed", [])


def test_restart_sets_its_keys_again_on_the_way_to_its_checkpoint(play):
    steps = """{op: store_set, key: ready, ranks: 0}, {op: checkpoint},
        {op: store_get, key: ready}, {op: all_reduce}"""
    own_store = {"stack__max_restarts": 1, "stack__keys_per_attempt": True}
    run = play(steps, "kill ranks=1 at=all_reduce", **TORCHRUN, **own_store)
    assert (run.status, run.restarts) == ("completed", 1)
