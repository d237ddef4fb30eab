import pytest

import hangsim
from hangsim.faultinject.staging.shrinking import shrink


def job(*steps, **fields):
    return hangsim.load(
        {
            "cluster": {"nodes": 128, "ranks_per_node": 8},
            "program": [{"op": "init"}, *steps, {"op": "barrier"}],
            **fields,
        }
    )


def test_named_ranks_keep_their_groups_first_members_and_a_partner():
    scenario = job(
        {"op": "new_group", "group": "tp"},
        {"op": "new_group", "group": "dp"},
        {"op": "broadcast", "group": "tp", "root": 2},
        groups={"tp": {"size": 8}, "dp": {"stride": 8}},
        faults=["hang ranks=517 at=barrier"],
    )

    kept = set(shrink(scenario, "gloo", None, None).kept)

    assert {517, 512, 514, 5, 0} <= kept
    for name in ("tp", "dp"):
        assert all(len(kept & set(scenario.layout(name).members(rank))) >= 2 for rank in kept)


def test_broad_set_of_ranks_keeps_some_inside_it_and_some_outside():
    kept = shrink(job({"op": "all_reduce", "ranks": "0-1000"}), "gloo", None, None).kept

    assert len(kept) <= 8
    assert kept[0] <= 1000 < kept[-1]


def test_too_few_ranks_for_the_named_ones_are_refused_with_the_number_needed():
    with pytest.raises(hangsim.ScenarioError, match="Give --ranks 4"):
        shrink(job(faults=["kill ranks=3,5,7"]), "gloo", 2, None)


def test_rank_with_the_longest_random_draw_is_kept():
    load = {"op": "work", "name": "load", "takes": {"median": "2m", "p99": "6m"}}
    scenario = job(load, stack={"backend": "gloo"}, timeouts={"process_group": "5m"})

    kept = shrink(scenario, "gloo", None, None).kept

    assert set(kept) & set(hangsim.simulate(scenario).culprits)


def test_shortest_timeout_becomes_three_seconds():
    scenario = job({"op": "set_timeout", "timeout": "100s"}, timeouts={"process_group": "2h"})

    assert shrink(scenario, "gloo", None, None).time_scale == pytest.approx(0.03)


def test_long_loop_is_cut_but_not_before_its_fault():
    loop = {"op": "loop", "times": 100_000, "body": [{"op": "all_reduce"}]}
    scenario = job(loop, faults=["hang ranks=1 at=all_reduce nth=70"])

    assert 70 < shrink(scenario, "gloo", None, None).scenario.program[1].times < 100
    assert shrink(scenario, "gloo", None, 1).scenario.program[1].times == 100_000


def test_large_sizes_that_differ_still_differ():
    scenario = job({"op": "all_reduce", "size": "1GiB"}, {"op": "all_reduce", "size": "2GiB"})

    sizes = shrink(scenario, "gloo", None, None).sizes

    assert sizes[2**30] < sizes[2**31] < 2 * 2**20


@pytest.mark.parametrize(("takes", "timeout_s"), [("25m", 3), ("14m", 5), ("6m", 5), ("10m", 10)])
def test_close_call_is_given_more_real_time(takes, timeout_s):
    scenario = hangsim.load("rank0-slow-load", {"load_model.takes": takes})
    assert shrink(scenario, "gloo", None, None).time_scale * 600 == pytest.approx(timeout_s)
