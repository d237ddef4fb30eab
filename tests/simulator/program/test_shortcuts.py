"""The shortcuts at sizes that no plain run could reach. `benchmarks/scale.py` has the times."""

import random
from pathlib import Path

import pytest

from hangsim import ScenarioError, load, simulate
from hangsim.reports import terminal
from hangsim.scenarios.draws import draw
from hangsim.scenarios.steps import Spread

TRAINING = Path(__file__).parents[3] / "benchmarks" / "training.yaml"


def test_hang_among_131072_ranks_fits_a_screen_and_a_small_file(capsys):
    run = simulate(TRAINING)
    assert (run.world_size, run.culprits) == (131_072, [777])
    assert len(run.to_json()) < 100_000
    terminal.show(run)
    assert len(capsys.readouterr().out.splitlines()) <= 30


def test_skipped_passes_of_a_pipeline_give_the_same_run():
    sets = {"cluster.nodes": 8, "train.times": 12, "faults.0.nth": 11, "faults.0.ranks": 20}
    scenario = load(TRAINING, sets)
    assert simulate(scenario) == simulate(scenario, shortcuts=False)


def test_sequence_number_and_time_count_through_skipped_nested_loops(play):
    steps = """{op: loop, times: 100000, body: [
        {op: loop, times: 10000, body: [{op: all_reduce}]}, {op: work, takes: 1s}]}"""
    run = play(steps, "hang ranks=1 at=all_reduce nth=987654321")
    assert "SeqNum=987654321," in run.message
    assert run.faults[0].fired_at_s > 98_765


def test_timed_fault_lands_in_the_right_pass_of_a_skipped_loop(play):
    steps = "{op: loop, times: 1e9, body: [{op: work, takes: 1s}, {op: all_reduce}]}"
    period_s = play(steps.replace("1e9", "1")).ended_at_s
    run = play(steps, f"hang ranks=1 after={100000.5 * period_s}")
    assert "SeqNum=100001," in run.message


def test_group_that_runs_on_after_another_has_hung_is_skipped_too(play):
    steps = """{op: new_group, group: near},
        {op: loop, times: 1e7, body: [{op: work, takes: 1s}, {op: all_reduce, group: near}]}"""
    run = play(
        steps, "hang ranks=3 at=all_reduce nth=5", groups={"near": {"size": 2}}, stack__torch="2.4"
    )
    assert run.rank(0).fate == "completed"


def test_loop_that_takes_no_time_is_skipped(play):
    assert play("{op: loop, times: 1e12, body: [{op: sync}]}").ended_at_s == 0


def test_a_million_ranks(play):
    cluster = {"nodes": 131_072, "ranks_per_node": 8}
    run = play("{op: barrier}", "hang ranks=0 at=barrier", cluster=cluster)
    assert str(run.rank(1).ranks) == "1-1048575"


def test_work_that_cannot_be_skipped_is_refused(play):
    steps = "{op: loop, times: 1e8, body: [{op: work, takes: {median: 1, p99: 2}}, {op: barrier}]}"
    with pytest.raises(ScenarioError, match="100,000,000 iterations is too much work"):
        play(steps)


@pytest.mark.parametrize("size", ["4KiB", "64MiB"])
def test_pipeline_that_only_runs_forward_is_skipped(play, size):
    steps = f"""{{op: loop, times: 1e7, body: [{{op: recv, peer: previous, size: {size}}},
        {{op: work, takes: 1s}}, {{op: send, peer: next, size: {size}}}]}}"""
    run = play(steps, cluster__nodes=2, stack__launcher="torchrun")
    assert run.ended_at_s == pytest.approx(1e7, rel=0.01)


DRAWN = """{op: new_group, group: tp}, {op: new_group, group: dp}, {op: loop, times: %d, body: [
    {op: work, name: step, takes: {median: 1s, p99: 3s}},
    {op: all_reduce, group: tp}, {op: all_reduce, group: dp}]}"""
MESH = {"tp": {"size": 2}, "dp": {"stride": 2}}


def test_drawn_passes_last_as_long_as_their_slowest_rank(play):
    run = play(DRAWN % 1000, groups=MESH, cluster={"nodes": 128, "ranks_per_node": 8})
    slowest = [draw(Spread(median=1, p99=3), 0, 4, lap, 1024).max() for lap in range(1000)]
    # The rest is the collectives' own time, under a millisecond a pass.
    assert 0 < run.ended_at_s - sum(slowest) < 1


def test_picture_has_every_step_of_the_passes_that_were_crossed():
    work = {"op": "work", "name": "step", "takes": {"median": 1, "p99": 3}}
    loop = {"op": "loop", "times": 6, "body": [work, {"op": "barrier"}]}
    run = simulate({"cluster": {"nodes": 2}, "program": [{"op": "init"}, loop]}, spans=True)
    took_s = [s.end_s - s.start_s for s in run.spans if (s.rank, s.label) == (1, "step")]
    assert took_s == pytest.approx([draw(Spread(median=1, p99=3), 0, 2, n, 2)[1] for n in range(6)])


def test_calls_that_nobody_waits_for_are_skipped_too(play):
    def length_s(times):
        steps = f"{{op: loop, times: {times}, body: [{{op: all_reduce, wait: false}}]}}"
        return play(steps).ended_at_s

    assert length_s(10**9) == pytest.approx(10**8 * length_s(10))


def saving_at_random(times, *faults):
    step = [
        {"op": "recv", "peer": "previous", "size": "8MB"},
        {"op": "work", "name": "step", "takes": "1s"},
        {"op": "send", "peer": "next", "size": "8MB"},
        {"op": "all_reduce"},
    ]
    save = {"op": "checkpoint", "takes": {"median": 5, "p99": 20}}
    body = [{"op": "loop", "times": 5, "body": step}, save, {"op": "barrier"}]
    return {
        "cluster": {"ranks_per_node": 3},
        "stack": {"torch": "2.2", "max_restarts": 1},
        "program": [{"op": "init"}, {"op": "loop", "times": times, "body": body}],
        "faults": list(faults),
    }


@pytest.mark.parametrize(
    "fault",
    [
        "hang ranks=1 at=step nth=38",
        "kill ranks=2 after=150s",
        "delay ranks=0 after=101s duration=3s",
        "slow_link ranks=1 at=send nth=22 bandwidth=10MB/s",
    ],
)
def test_crossing_a_fixed_loop_between_random_checkpoints_changes_nothing(fault):
    job = saving_at_random(10, fault)
    assert simulate(job) == simulate(job, shortcuts=False)


def one_way_pipeline(rng):
    stages, times = rng.choice((3, 6)), rng.choice((7, 12))
    size = rng.choice(("4KiB", "4KiB", "1MiB", "3MiB", "8MiB"))
    source, sink = rng.sample(("previous", "next"), 2)
    body = [
        {"op": "recv", "group": "pp", "peer": source, "size": size},
        {"op": "work", "name": "step", "takes": "1s"},
        {"op": "work", "takes": rng.choice((0, 0, 0, 2)), "ranks": rng.randrange(stages)},
        {"op": "send", "group": "pp", "peer": sink, "size": size},
        *[{"op": "all_reduce", "group": "dp", "size": "1GiB"}] * rng.randrange(2),
    ]
    when = rng.choice(
        (f"at=step nth={rng.randint(1, times)}", f"after={rng.uniform(0, times):.2f}")
    )
    fault = rng.choice(("hang", "delay duration=1.5", "delay duration=30", None))
    made = [
        {"op": "new_group", "group": name, "timeout": rng.choice((4, 600, 600))}
        for name in ("pp", "dp")
    ]
    ending = rng.choice(([], [{"op": "barrier"}], [{"op": "destroy"}], body))
    return {
        "cluster": {"nodes": 2, "ranks_per_node": stages},
        "stack": {"launcher": rng.choice(("none", "torchrun", "slurm"))},
        "groups": {"pp": {"size": stages}, "dp": {"stride": stages}},
        "program": [{"op": "init"}, *made, {"op": "loop", "times": times, "body": body}, *ending],
        "faults": [f"{fault} ranks={rng.randrange(2 * stages)} {when}"] * bool(fault),
    }


@pytest.mark.parametrize("seed", range(12))
def test_skipping_a_pipeline_that_runs_one_way_changes_nothing(seed):
    job = one_way_pipeline(random.Random(seed))
    assert simulate(job) == simulate(job, shortcuts=False)


def test_progress_rises_through_all_the_loops():
    step = {"op": "work", "takes": {"median": 1, "p99": 2}}
    loops = [{"op": "loop", "times": times, "body": [step]} for times in (1, 3)]
    heard = []
    simulate({"cluster": {"nodes": 1}, "program": loops}, progress=heard.append)
    assert heard == [0, 0.25, 0.5, 0.75]
