import pytest

TRAIN = """{op: loop, times: 10, body: [
    {op: work, name: step, takes: 1s}, {op: all_reduce}, {op: checkpoint}]}"""
KILL = "kill ranks=1 at=step nth=8"
STOCK = {"stack__launcher": "torchrun", "stack__max_restarts": 1}
NEW_STORE = {
    **STOCK,
    "stack__rendezvous": "c10d",
    "stack__env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1},
}
TWO_NODES = {"cluster__nodes": 2, "cluster__ranks_per_node": 2}


def restarts(run):
    return [(e.at_s, str(e.ranks)) for e in run.timeline if e.text.startswith("was restarted")]


def test_restart_resumes_after_the_last_checkpoint(play):
    run = play(TRAIN, KILL, **NEW_STORE)
    assert (run.status, run.restarts, run.culprits, run.notes) == ("completed", 1, [1], [])
    assert run.recovered_at_s == run.attempts[0].ended_at_s == pytest.approx(7.1)
    assert run.ended_at_s == pytest.approx(7.1 + 3, abs=0.01)


def test_restart_without_a_checkpoint_starts_over(play):
    run = play(TRAIN.replace(", {op: checkpoint}", ""), KILL, **NEW_STORE)
    assert run.ended_at_s == pytest.approx(7.1 + 10, abs=0.01)


def test_restart_sets_its_keys_again_on_the_way_to_its_checkpoint(play):
    steps = """{op: store_set, key: ready, ranks: 0}, {op: checkpoint},
        {op: store_get, key: ready}, {op: all_reduce}"""
    run = play(steps, "kill ranks=1 at=all_reduce", **NEW_STORE)
    assert (run.status, run.restarts) == ("completed", 1)


def test_repeating_fault_uses_up_the_restarts(play):
    run = play(
        TRAIN, "kill ranks=1 at=step nth=2 repeat=true", **NEW_STORE | {"stack__max_restarts": 2}
    )
    assert (run.status, run.restarts, len(run.attempts)) == ("failed", 2, 2)


@pytest.mark.parametrize(("limit", "status"), [("1h", "completed"), ("9s", "failed")])
def test_time_limit_holds_over_all_attempts(play, limit, status):
    run = play(TRAIN, KILL, timeouts__job=limit, **NEW_STORE)
    assert (run.status, run.restarts) == (status, 1)


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
@pytest.mark.parametrize(("backend", "symptom"), [("gloo", "network_error"), ("nccl", "peer_lost")])
def test_restart_on_the_agents_store_dials_the_dead(play, rendezvous, backend, symptom):
    run = play(TRAIN, KILL, stack__backend=backend, stack__rendezvous=rendezvous, **STOCK)
    assert (run.status, run.rank(1).symptom, run.recovered_at_s) == ("failed", symptom, None)
    assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in run.notes[0]
    assert play(TRAIN, KILL, stack__backend=backend, **NEW_STORE).status == "completed"


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("keys", [{"stack__keys_per_attempt": True}, {"stack__torch": "2.5"}])
def test_keys_for_each_attempt_cure_one_node(play, backend, keys):
    assert play(TRAIN, KILL, stack__backend=backend, **STOCK, **keys).status == "completed"


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_attempt_that_published_nothing_leaves_nothing_to_find(play, backend):
    run = play(TRAIN, "kill at=init", stack__backend=backend, **STOCK)
    assert (run.status, run.restarts) == ("completed", 1)


@pytest.mark.parametrize(("head_start", "status"), [("0s", "failed"), ("6s", "completed")])
def test_first_rank_that_is_well_ahead_replaces_the_old_id(play, head_start, status):
    steps = f"{{op: work, takes: {head_start}, ranks: 1-3}}, {{op: all_reduce}}, {{op: all_reduce}}"
    assert play(steps, "error ranks=1 at=all_reduce nth=2", **STOCK).status == status


def test_old_signal_to_dump_aborts_a_healthy_restart_whatever_its_keys(play):
    steps = "{op: all_reduce}, {op: all_reduce}, {op: work, takes: 1h}"
    hang = "hang ranks=1 at=all_reduce nth=2"
    run = play(steps, hang, stack__keys_per_attempt=True, **STOCK)
    assert (run.status, run.rank(0).fate) == ("failed", "aborted")
    assert run.rank(0).at_s - run.attempts[0].ended_at_s == pytest.approx(481)
    assert play(steps, hang, **NEW_STORE).status == "completed"


def test_static_rendezvous_restarts_each_node_in_its_own_time(play):
    run = play(TRAIN, "kill ranks=3 at=step nth=8", **STOCK, **TWO_NODES)
    (first_at, first), (second_at, second) = restarts(run)
    assert (first, first_at, second) == ("2-3", pytest.approx(7.1), "0-1")
    assert second_at > 7 + 10 + 60
    assert run.status != "completed"
    assert "restarts alone" in run.notes[0]


def test_node_that_never_fails_is_never_restarted(play):
    run = play(TRAIN, "kill ranks=3 at=step", stack__keys_per_attempt=True, **STOCK, **TWO_NODES)
    assert [ranks for _, ranks in restarts(run)] == ["2-3"]
    assert (run.status, run.ended_by) == ("hung", "deadlock")
    assert [run.rank(rank).fate for rank in range(4)] == ["stuck", "stuck", "raised", "raised"]
    assert run.rank(2).symptom == "store_timeout"


def test_each_agent_has_its_own_restarts(play):
    kills = ("kill ranks=0 at=step nth=2", "kill ranks=3 at=step nth=5")
    run = play(TRAIN, *kills, **NEW_STORE, **TWO_NODES)
    assert (run.status, run.restarts) == ("completed", 2)
    run = play(TRAIN, kills[0], "kill ranks=1 at=step nth=5", **NEW_STORE, **TWO_NODES)
    assert (run.status, run.restarts) == ("failed", 1)


def test_keys_named_after_the_restart_count_split_a_job_of_two_nodes(play):
    run = play(TRAIN, KILL, stack__keys_per_attempt=True, **NEW_STORE, **TWO_NODES)
    assert run.attempts[1].symptom == "store_timeout"
    assert "counts its own restarts" in run.notes[0]
