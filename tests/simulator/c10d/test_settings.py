"""Variables and backend strings do what torch and NCCL make of them, not what they seem to say."""

import pytest

TRAIN = "{op: loop, times: 3, body: [{op: work, takes: 1s}, {op: all_reduce}]}"
HANG = "hang ranks=2 at=all_reduce nth=3"
MODE_0 = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}


@pytest.mark.parametrize("torch", ["2.5", "2.8"])
def test_desync_debug_turns_mode_0_into_3(play, torch):
    env = MODE_0 | {"TORCH_NCCL_DESYNC_DEBUG": 1}
    run, in_mode_3 = (play(TRAIN, HANG, stack__torch=torch, stack__env=e) for e in (env, {}))
    assert (run.rank(0).fate, run.rank(0).at_s) == ("aborted", in_mode_3.rank(0).at_s)


def test_monitor_that_is_switched_off_still_tells_of_a_stuck_watchdog(play):
    env = {"TORCH_NCCL_ENABLE_MONITORING": 0}
    run = play(TRAIN, "watchdog_stall ranks=1 at=all_reduce", stack__env=env)
    assert (run.status, run.symptom, run.rank(1).fate) == ("hung", "heartbeat_timeout", "stuck")


@pytest.mark.parametrize(
    "variable",
    [
        "TORCH_NCCL_ASYNC_ERROR_HANDLING=true",
        "TORCH_NCCL_BLOCKING_WAIT=on",
        "TORCH_DIST_INIT_BARRIER=yes",
    ],
)
def test_word_that_torch_cannot_read_fails_init(play, variable):
    run = play(TRAIN, stack__env=dict([variable.split("=")]))
    assert (run.status, run.symptom, run.rank(0).where) == ("failed", "setup_error", "init")


def test_gloo_reads_none_of_nccls_variables(play):
    env = {"TORCH_NCCL_BLOCKING_WAIT": "on"}
    assert play(TRAIN, stack__env=env, stack__backend="gloo").status == "completed"


def test_true_is_not_1_to_the_variable_that_gives_a_restart_its_own_store(play):
    restart = {"stack__launcher": "torchrun", "stack__rendezvous": "c10d", "stack__max_restarts": 1}
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "true"}
    run = play(TRAIN, "kill ranks=1 at=all_reduce nth=2", stack__env=env, **restart)
    assert run.status == "failed"
    assert run.notes[0].startswith("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=true is read as 0")


@pytest.mark.parametrize(
    ("torch", "algorithms", "status"),
    [
        ("2.6", "Tree", "completed"),
        ("2.7", "Tree", "failed"),
        ("2.7", "^Ring", "failed"),
        ("2.7", "Tree,Ring", "completed"),
        ("2.7", "allreduce:tree", "completed"),
    ],
)
def test_broadcast_needs_the_ring_from_nccl_2_24(play, torch, algorithms, status):
    run = play("{op: broadcast}", stack__torch=torch, stack__env={"NCCL_ALGO": algorithms})
    assert run.status == status
    assert ("no algorithm/protocol available" in (run.message or "")) == (status == "failed")


@pytest.mark.parametrize(
    ("torch", "ranks", "symptom"),
    [("2.7", 8, "shm_exhausted"), ("2.9", 2, None), ("2.11", 2, "shm_exhausted")],
)
def test_shm_pool_has_each_releases_size(play, torch, ranks, symptom):
    run = play(TRAIN, stack__torch=torch, cluster__ranks_per_node=ranks, cluster__shm="64MiB")
    assert run.symptom == symptom


@pytest.mark.parametrize(("torch", "symptom"), [("2.8", "store_timeout"), ("2.9", None)])
def test_eager_transfers_share_the_groups_communicator_from_2_9(play, torch, symptom):
    steps = "{op: send, ranks: 0, peer: 1}, {op: recv, ranks: 1, peer: 0}"
    run = play(steps, "hang ranks=0 at=send", stack__torch=torch, stack__eager_init=True)
    assert run.symptom == symptom


def test_infiniband_timeout_of_32_retries_for_ever(play):
    cut = {"cluster__nodes": 4, "cluster__ranks_per_node": 1, "timeouts__process_group": "10m"}
    partition = "partition ranks=2 at=all_reduce nth=3"
    assert play(TRAIN, partition, **cut).symptom == "network_error"
    assert (
        play(TRAIN, partition, stack__env={"NCCL_IB_TIMEOUT": 32}, **cut).symptom
        == "collective_timeout"
    )


@pytest.mark.parametrize(("torch", "timeout_s"), [("2.8", 10), ("2.9", 2)])
def test_gloo_keeps_its_timeout_before_2_9(play, torch, timeout_s):
    steps = f"{{op: set_timeout, timeout: 2s}}, {TRAIN}"
    run = play(steps, HANG, stack__backend="gloo", stack__torch=torch)
    assert (run.timeout.value_s, bool(run.notes)) == (timeout_s, torch == "2.8")


@pytest.mark.parametrize(
    ("torch", "symptom", "at_s"), [("2.5", "network_error", 1), ("2.7", "peer_lost", 61)]
)
def test_dialling_a_dead_peer_fails_as_each_nccl_does(play, torch, symptom, at_s):
    steps = "{op: all_reduce}, {op: work, takes: 1s}, {op: all_to_all}"
    run = play(steps, "kill ranks=2 at=work", stack__torch=torch)
    assert (run.symptom, run.detected_at_s) == (symptom, pytest.approx(at_s, abs=0.01))
