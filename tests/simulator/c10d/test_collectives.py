"""Who can finish without whom, and how long it takes."""

import pytest

from hangsim import load, simulate
from hangsim.simulator.c10d.channel import Channel
from hangsim.simulator.c10d.gloo.context import Context


def finished(run):
    return [rank for rank in range(run.world_size) if run.rank(rank).fate == "completed"]


@pytest.mark.parametrize(
    ("backend", "step", "absent", "through"),
    [
        ("nccl", "op: all_reduce", 2, []),
        ("nccl", "op: all_gather", 2, []),
        ("nccl", "op: all_to_all", 2, []),
        ("nccl", "op: broadcast", 2, [0, 1]),
        ("nccl", "op: broadcast, root: 3", 1, [0, 3]),
        ("nccl", "op: broadcast, size: 1GiB", 3, []),
        ("nccl", "op: reduce", 3, [1, 2]),
        ("nccl", "op: gather", 2, [1, 3]),
        ("nccl", "op: scatter", 2, [0, 1, 3]),
        ("nccl", "op: scatter, size: 1GiB", 2, [1, 3]),
        ("gloo", "op: all_reduce", 2, []),
        ("gloo", "op: barrier", 2, []),
        ("gloo", "op: broadcast", 2, [1, 3]),
        ("gloo", "op: broadcast", 1, [2]),
        ("gloo", "op: gather", 2, [1, 3]),
        ("gloo", "op: scatter", 0, []),
    ],
)
def test_structure_decides_who_finishes_without_an_absent_rank(
    play, backend, step, absent, through
):
    steps = f"{{{step}}}, {{{step}, name: second}}"
    run = play(steps, f"hang ranks={absent} at=second", stack__backend=backend)
    assert finished(run) == through
    assert run.culprits == [absent]


def test_small_sender_runs_eight_calls_ahead_and_times_out_on_a_later_one(play):
    steps = "{op: loop, times: 50, body: [{op: broadcast}]}"
    run = play(steps, "hang ranks=1 at=broadcast nth=2", cluster__ranks_per_node=2)
    assert "SeqNum=10," in run.rank(0).message


def test_each_group_counts_its_own_sequence_numbers(play):
    steps = """{op: new_group, group: pair, timeout: 5s},
        {op: loop, times: 7, body: [
            {op: all_reduce}, {op: all_reduce}, {op: barrier, group: pair}]}"""
    run = play(steps, "hang ranks=1 at=barrier nth=7", groups={"pair": [0, 1]})
    assert "SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=5000" in run.message


def test_root_counts_within_each_group_of_a_family(play):
    steps = """{op: new_group, group: far},
        {op: loop, times: 2, body: [{op: broadcast, group: far, root: 1}]}"""
    run = play(steps, "hang ranks=2-3 at=broadcast nth=2", groups={"far": {"stride": 2}})
    assert (finished(run), run.culprits) == ([], [2, 3])


def test_queued_collective_overlaps_work_and_its_clock_starts_when_queued(play):
    steps = "{op: barrier}, {op: all_reduce, wait: false}, {op: work, takes: 8s}, {op: sync}"
    assert play(steps, "delay ranks=1 at=all_reduce duration=1s").ended_at_s == pytest.approx(
        9, 0.01
    )
    assert play(steps, "hang ranks=1 at=all_reduce").detected_at_s == pytest.approx(10, 0.01)


def test_pipeline_stages_run_one_after_another(play):
    steps = "{op: recv, peer: previous}, {op: work, takes: 1s}, {op: send, peer: next}"
    run = play(steps, stack__launcher="torchrun")
    assert run.ended_at_s == pytest.approx(4, 0.01)


def test_gloo_timeout_restarts_with_each_wait_that_completes(play):
    late = [f"delay ranks={rank} at=gather duration={8 * rank}" for rank in (1, 2, 3)]
    assert play("{op: gather}", *late, stack__backend="gloo").status == "completed"


def test_gloo_timeout_closes_connections_so_a_late_rank_fails_on_arrival(play):
    run = play(
        "{op: all_reduce}", "delay ranks=2 at=all_reduce duration=15s", stack__backend="gloo"
    )
    assert (run.rank(2).symptom, run.rank(2).at_s) == ("peer_lost", 15)


def test_gloo_aborts_the_rank_that_is_sent_more_than_it_expects(play):
    steps = "{op: all_reduce, ranks: 0-2, size: 8KiB}, {op: all_reduce, ranks: 3}"
    run = play(steps, stack__backend="gloo")
    assert (run.symptom, run.culprits, run.rank(3).fate) == ("mismatch", [3], "aborted")


def test_slow_link_slows_only_the_groups_that_it_is_in(play):
    steps = """{op: new_group, group: near}, {op: all_reduce, group: near, size: 1GB},
        {op: work, takes: 100s, name: rest}"""
    groups = {"near": {"size": 2}}
    run = play(steps, "slow_link ranks=3 bandwidth=100MB/s", groups=groups, horizon=105)
    assert finished(run) == [0, 1]


def test_queued_gloo_call_blames_whom_it_waited_for_though_it_raises_much_later(play):
    steps = "{op: all_reduce, wait: false}, {op: work, takes: 1h}, {op: sync}"
    run = play(steps, "hang ranks=1 at=all_reduce", stack__backend="gloo")
    assert (run.symptom, run.culprits, run.detected_at_s) == ("collective_timeout", [1], 3600)


def test_nccl_barrier_pairs_up_with_an_all_reduce_of_one_number(play):
    steps = "{op: barrier, ranks: 0}, {op: all_reduce, size: 4, ranks: 1-3}"
    assert play(steps).status == "completed"


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("timeout", [2, 3, 100])
def test_death_goes_round_a_gloo_ring_as_if_all_were_looked_at_again(
    monkeypatch, tmp_path, op, timeout
):
    def printed(folder):
        job = {
            "cluster": {"nodes": 1, "ranks_per_node": 32},
            "stack": {"backend": "gloo", "launcher": "none"},
            "timeouts": {"process_group": timeout},
            "program": [{"op": "init"}, {"op": "work", "takes": 1}, {"op": op}],
        }
        faults = [f"kill ranks=3 at={op}", f"hang ranks=20 at={op}"]
        run = simulate(load(job, {}, faults), logs=tmp_path / folder)
        assert run.rank(5).symptom == "peer_lost"
        return run, {file.name: file.read_text() for file in (tmp_path / folder).iterdir()}

    by_neighbours = printed("neighbours")
    monkeypatch.setattr(Context, "_hang_up", Channel._hang_up)
    assert printed("all") == by_neighbours
