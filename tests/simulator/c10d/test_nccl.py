"""The watchdog, its monitor, communicators and links."""

import pytest

from hangsim import load, simulate

TRAIN = "{op: loop, times: 3, body: [{op: work, takes: 1s}, {op: all_reduce}]}"
HANG = "hang ranks=2 at=all_reduce nth=3"
TWO_NODES = {"cluster__nodes": 2, "cluster__ranks_per_node": 2}


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ("2.2", "got error: Socket Timeout."),
        ("2.5", "got error: wait timeout after 10000ms, keys:"),
    ],
)
def test_store_timeout_is_worded_by_release(play, torch, words):
    assert words in play(TRAIN, "hang ranks=0 at=all_reduce", stack__torch=torch).message


def test_subgroup_id_is_fetched_under_the_stores_timeout_not_its_own(play):
    steps = "{op: new_group, group: pair, timeout: 1h}, {op: all_reduce, group: pair}"
    run = play(
        steps, "hang ranks=2 at=all_reduce", groups={"pair": [2, 3]}, stack__launcher="torchrun"
    )
    assert (run.symptom, run.detected_at_s, run.timeout.name) == ("store_timeout", 10, "store")
    assert run.message.startswith("[1] is setting up")


@pytest.mark.parametrize(("torch", "pause_s"), [("2.2", 0), ("2.5", 0), ("2.11", 60)])
def test_pause_before_the_abort_depends_on_the_release(play, torch, pause_s):
    run = play(TRAIN, HANG, stack__torch=torch)
    assert run.rank(0).at_s - run.detected_at_s == pytest.approx(pause_s)


def test_torch_2_0_hangs_in_silence_unless_a_launcher_sets_the_mode(play):
    run = play(TRAIN, HANG, stack__torch="2.0")
    assert (run.status, run.symptom, run.ended_by) == ("hung", None, "deadlock")
    assert "mode 0" in run.stuck[0].unguarded
    assert play(TRAIN, HANG, stack__torch="2.0", stack__launcher="torchrun").status == "failed"


def test_blocking_wait_raises_in_the_caller_on_older_releases(play):
    run = play(TRAIN, HANG, stack__torch="2.4", stack__env={"TORCH_NCCL_BLOCKING_WAIT": 1})
    assert (run.rank(0).fate, run.rank(0).symptom) == ("raised", "collective_timeout")


def test_mode_2_frees_the_rank_and_its_next_call_raises(play):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2}
    run = play(TRAIN, "hang ranks=2 at=all_reduce nth=2", stack__env=env, stack__torch="2.4")
    assert (run.rank(0).fate, run.rank(0).exit_code) == ("raised", 1)


def test_dump_signal_ends_even_the_hung_rank_if_the_store_lives(play):
    run = play(TRAIN, HANG)
    assert run.rank(2).fate == "aborted"
    assert run.rank(2).at_s == pytest.approx(run.detected_at_s + 481)
    assert play(TRAIN, HANG, "store_loss ranks=2 after=2s").rank(2).fate == "stuck"


def test_monitor_notices_a_stalled_watchdog_within_two_periods_and_aborts_after_a_third(play):
    run = play("{op: work, takes: 1h}", "watchdog_stall ranks=1 after=30s", timeouts__heartbeat=100)
    assert (run.symptom, run.culprits) == ("heartbeat_timeout", [1])
    assert (run.detected_at_s, run.rank(1).at_s) == (200, 300)


def test_nonblocking_communicator_puts_a_limit_on_the_bootstrap(play):
    env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": 1, "TORCH_NCCL_NONBLOCKING_TIMEOUT": 40}
    run = play(TRAIN, "hang ranks=2 at=all_reduce", stack__env=env)
    assert (run.detected_at_s, run.culprits) == (41, [2])


def test_init_barrier_catches_a_late_rank_that_the_agents_store_would_let_pass(play):
    late = "delay ranks=2 at=init duration=20s"
    assert play(TRAIN, late, stack__launcher="torchrun").status == "completed"
    run = play(TRAIN, late, stack__launcher="torchrun", stack__env={"TORCH_DIST_INIT_BARRIER": 1})
    assert (run.symptom, run.culprits) == ("rendezvous_timeout", [2])


def test_debug_detail_names_an_absent_rank(play):
    run = play(TRAIN, HANG, stack__env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert "Rank 2 failed to pass monitoredBarrier in 10000 ms" in run.message


def test_set_timeout_shortens_later_collectives(play):
    run = play(f"{{op: barrier}}, {{op: set_timeout, timeout: 2s}}, {TRAIN}", HANG)
    assert run.detected_at_s == pytest.approx(5, abs=0.1)


def test_kernel_that_never_runs_is_the_culprit_though_its_rank_times_out_too(play):
    run = play(TRAIN, "kernel_hang ranks=2 at=all_reduce nth=3")
    assert (run.rank(2).symptom, run.culprits) == ("collective_timeout", [2])


def test_illegal_access_aborts_without_the_pause(play):
    run = play(TRAIN, "cuda_error kind=illegal_access ranks=2 at=all_reduce nth=3")
    assert (run.symptom, run.rank(2).fate) == ("cuda_error", "aborted")
    assert run.rank(2).at_s == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("link", "symptom", "after_s"),
    [
        ("nvlink", "collective_timeout", 60),
        ("socket", "peer_lost", 0),
        ("infiniband", "network_error", 30),
    ],
)
def test_dead_peer_looks_different_over_each_link(play, link, symptom, after_s):
    cluster = {"ranks_per_node": 4} if link == "nvlink" else {"nodes": 4, "inter_node": link}
    run = play(
        TRAIN, "kill ranks=2 at=all_reduce nth=3", cluster=cluster, timeouts__process_group=60
    )
    assert (run.symptom, run.culprits) == (symptom, [2])
    assert run.detected_at_s == pytest.approx(3 + after_s, abs=0.2)


@pytest.mark.parametrize(
    ("link", "outage_s", "symptom"),
    [
        ("infiniband", 25, None),
        ("infiniband", 35, "network_error"),
        ("socket", 35, None),
        ("socket", 65, "collective_timeout"),
    ],
)
def test_link_that_comes_back_in_time_costs_only_the_outage(play, link, outage_s, symptom):
    cut = f"partition ranks=2-3 at=all_reduce nth=2 duration={outage_s}"
    run = play(TRAIN, cut, cluster__inter_node=link, timeouts__process_group=60, **TWO_NODES)
    assert run.symptom == symptom
    assert symptom or run.ended_at_s == pytest.approx(3 + outage_s, abs=0.1)


@pytest.mark.parametrize(("pools", "losers"), [(8, []), (7, [3]), (5, [1, 2, 3]), (3, [3])])
def test_shm_runs_out_by_arithmetic(play, pools, losers):
    steps = "{op: barrier}, {op: new_group, group: all}, {op: barrier, group: all}"
    run = play(steps, groups={"all": "0-3"}, stack__torch="2.4", cluster__shm=pools * 5_767_524)
    assert run.culprits == losers
    assert run.symptom == ("shm_exhausted" if losers else None)


def test_destroying_a_group_gives_its_shm_back(play):
    steps = """{op: new_group, group: a}, {op: barrier, group: a}, {op: destroy, group: a},
        {op: work, takes: 1s}, {op: barrier}"""
    run = play(steps, groups={"a": "0-3"}, stack__torch="2.4", cluster__shm=4 * 5_767_524)
    assert run.status == "completed"


def test_only_neighbours_dial_a_rank_that_died_before_the_links_were_connected(play):
    run = play(TRAIN, "kill ranks=2 at=work", stack__eager_init=True)
    assert [run.rank(rank).fate for rank in range(4)] == ["stuck", "raised", "killed", "raised"]
    assert run.detected_at_s == 61


def test_odd_call_is_blamed_even_while_it_is_still_connecting(play):
    steps = "{op: all_reduce}, {op: all_to_all, ranks: 1}, {op: all_reduce, ranks: [0, 2, 3]}"
    assert play(steps).culprits == [1]


@pytest.mark.parametrize("first", ["monitored_barrier", "all_reduce"])
def test_dump_signal_counts_nccl_calls_and_not_those_on_gloo(tmp_path, first):
    ops = [first, "all_reduce", "monitored_barrier", "monitored_barrier"]
    job = {
        "cluster": {"nodes": 1, "ranks_per_node": 2},
        "stack": {"torch": "2.7", "launcher": "none"},
        "program": [{"op": op} for op in ("init", *ops, "all_gather")],
    }
    simulate(load(job, {}, ["kernel_hang ranks=1 at=all_gather"]), logs=tmp_path)
    done = ops.count("all_reduce")
    counts = f"Last enqueued NCCL work: {done + 1}, last completed NCCL work: {done}."
    assert counts in (tmp_path / "rank0.log").read_text()
