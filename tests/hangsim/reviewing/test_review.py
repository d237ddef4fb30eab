import json
import math
from statistics import NormalDist

import pytest

from hangsim import load, review, simulate
from hangsim.reviewing.wording import markdown


def rows(found):
    return {row.name: row for row in found.timeouts}


def job(*steps, ranks=4, **more):
    program = [{"op": "init"}, {"op": "barrier"}, *steps, {"op": "destroy"}]
    return {"cluster": {"ranks_per_node": ranks}, "program": program} | more


def pause(takes, ranks=0):
    return [{"op": "work", "name": "pause", "takes": takes, "ranks": ranks}, {"op": "barrier"}]


def loop(times, *body):
    return {"op": "loop", "times": times, "body": list(body)}


@pytest.fixture(scope="module")
def slow_load():
    return review("rank0-slow-load")


def test_slow_load_has_too_short_a_timeout_and_the_recommendation_cures_it(slow_load):
    row = rows(slow_load)["process_group"]
    assert (row.verdict, row.value_s, row.longest_wait_s) == ("too_short", 600, 1500)
    assert slow_load.false_timeout_probability == 1
    cured = load("rank0-slow-load", {"timeouts.process_group": row.recommended_s})
    assert simulate(cured).status == "completed"


def test_hang_before_the_first_collective_is_unguarded_except_on_rank_0(slow_load):
    probes = {(p.step, p.rank): p for p in slow_load.probes if p.fault == "hang"}
    assert probes["broadcast", 15] in slow_load.unguarded
    assert probes["broadcast", 15].noticed_after_s is None
    assert probes["broadcast", 0].timeout == "store"


@pytest.mark.parametrize("name", ["rank0-slow-load", "shm-exhausted", "subgroup-default-timeout"])
def test_every_fix_completes_when_applied(name):
    fixes = review(name).fixes
    assert fixes
    assert all(simulate(load(name, fix.overrides)).status == "completed" for fix in fixes)


@pytest.mark.parametrize(
    ("stack", "call"),
    [
        ({"stack.torch": "2.2"}, "training = dist.new_group(timeout="),
        ({"stack.torch": "2.8", "stack.backend": "gloo"}, "training = dist.new_group(timeout="),
        ({"stack.torch": "2.13"}, "dist.distributed_c10d._set_pg_timeout("),
        ({"stack.torch": "2.14"}, "dist.set_timeout("),
    ],
)
def test_short_timeout_after_start_up_catches_a_hang_in_training_sooner(stack, call):
    slow_load = load("rank0-slow-load", stack)
    (fix,) = (fix for fix in review(slow_load).fixes if fix.lines[-1].startswith(call))
    run = simulate(load(slow_load, fix.overrides, ["hang ranks=3 at=step nth=2"]))
    run.expect(symptom="collective_timeout", detected_within="3m")


@pytest.mark.parametrize(
    ("wait", "timeout", "verdict"),
    [
        ("11m", "10m", "too_short"),
        ("9m", "10m", "tight"),
        ("3m", "10m", "ok"),
        ("3m", "9h", "too_long"),
    ],
)
def test_verdict_follows_the_margin(wait, timeout, verdict):
    found = review(job(*pause(wait), timeouts={"process_group": timeout}))
    assert rows(found)["process_group"].verdict == verdict
    assert bool(found.failures) == (verdict == "too_short")


def test_wait_that_builds_up_over_a_loop_is_seen():
    drift = loop(1000, {"op": "work", "takes": "1s", "ranks": 0})
    found = review(job(drift, {"op": "barrier"}))
    assert rows(found)["process_group"].longest_wait_s == pytest.approx(1000)


def test_every_timeout_in_force_has_a_row():
    group = {"op": "new_group", "group": "pair"}
    found = review(job(group, *pause("1m"), groups={"pair": [0, 1]}, timeouts={"job": "30s"}))
    names = ["process_group", "store", "pair", "heartbeat", "rendezvous", "exit_barrier", "job"]
    assert list(rows(found)) == names
    assert rows(found)["job"].verdict == "too_short"


def test_gpu_hours_are_ranks_times_the_time_until_the_job_is_gone():
    found = review(job({"op": "barrier", "name": "second"}, ranks=8))
    probe = next(p for p in found.probes if (p.step, p.fault) == ("second", "hang"))
    assert probe.noticed_after_s == pytest.approx(600, abs=1)
    assert probe.gpu_hours_lost == pytest.approx(8 * 660 / 3600, rel=0.01)


@pytest.mark.parametrize(
    ("slow", "passes", "timeout_s"),
    [(1, 1, 900), (1024, 1, 2400), (8, 100, 2400), (1, 100_000, 5000)],
)
def test_chance_agrees_with_the_closed_form_for_log_normal_waits(slow, passes, timeout_s):
    drawn = pause({"median": 480, "p99": 1500}, ranks=f"1-{slow}")
    found = review(job(loop(passes, *drawn), ranks=slow + 1, timeouts={"process_group": timeout_s}))
    sigma = math.log(1500 / 480) / NormalDist().inv_cdf(0.99)
    exact = 1 - NormalDist(math.log(480), sigma).cdf(math.log(timeout_s)) ** (slow * passes)
    assert abs(found.false_timeout_probability - exact) <= 1.5 * found.false_timeout_error < 0.03


def test_chance_agrees_with_counting_simulated_runs():
    drawn = {"op": "work", "takes": {"median": 100, "p99": 600}}
    pipeline = [{"op": "recv", "peer": "previous"}, drawn, {"op": "send", "peer": "next"}]
    scenario = job(loop(4, *pipeline, {"op": "all_reduce"}), timeouts={"process_group": 750})
    killed = sum(simulate(scenario | {"seed": seed}).symptom is not None for seed in range(150))
    assert review(scenario).false_timeout_probability == pytest.approx(killed / 150, abs=0.1)
    assert 20 < killed < 130


def test_only_rank_0s_lateness_counts_before_the_first_collective():
    def chance(rank):
        steps = [{"op": "init"}, *pause({"median": "10m", "p99": "20m"}, rank)]
        return review({"cluster": {"nodes": 2}, "program": steps}).false_timeout_probability

    assert chance(0) == pytest.approx(0.5, abs=0.02)
    assert chance(1) == 0


@pytest.mark.parametrize(
    ("scenario", "kind", "words"),
    [
        (
            "subgroup-default-timeout",
            "subgroup_timeout",
            "Group tp has 10m, not the default group's 2h",
        ),
        ("shm-exhausted", "shm", "128MiB is enough"),
        ("group-order-deadlock", "never_completes", "waited for each other in a cycle"),
        (
            job(stack={"torch": "2.1", "env": {"TORCH_NCCL_BLOCKING_WAIT": 1}}),
            "ignored_variable",
            "torch 2.1 reads NCCL_BLOCKING_WAIT",
        ),
        (job(stack={"torch": "2.0", "launcher": "none"}), "watchdog_off", "mode 0"),
    ],
)
def test_traps(scenario, kind, words):
    (trap,) = review(scenario).traps
    assert trap.kind == kind
    assert words in trap.text


def test_json_has_the_promised_fields(slow_load):
    saved = json.loads(slow_load.to_json())
    assert {"version", "timeouts", "false_timeout_probability", "unguarded"} <= set(saved)
    fields = {"name", "value_s", "source", "longest_wait_s", "verdict", "recommended_s"}
    assert fields <= set(saved["timeouts"][0])


def test_markdown_keeps_a_name_from_acting_as_markup():
    text = markdown(review(job(name="<b>|*x*</b>")))
    assert r"\<b\>\|\*x\*\</b\>" in text
    assert "| process_group | 10m |" in text


def test_exit_barrier_is_too_short_only_if_the_slower_node_still_needs_the_store():
    def row(*then):
        late = {"op": "work", "takes": "20m", "ranks": "2-3"}
        found = review(job(late, *then) | {"cluster": {"nodes": 2, "ranks_per_node": 2}})
        return rows(found)["exit_barrier"]

    assert (row().verdict, round(row().longest_wait_s)) == ("tight", 1200)
    assert row({"op": "store_set", "key": "done", "ranks": 2}).verdict == "too_short"


def test_members_of_a_monitored_barrier_wait_under_the_groups_timeout():
    steps = [pause("5m", ranks=1)[0], {"op": "monitored_barrier", "timeout": "20m"}]
    found = rows(review(job(*steps, stack={"backend": "gloo"})))
    assert found["process_group"].longest_wait_s == pytest.approx(300, abs=1)
    assert found["monitored_barrier"].longest_wait_s == pytest.approx(300, abs=1)


def test_timeout_that_ends_nothing_kills_no_run():
    found = review(job(*pause("20m"), stack={"env": {"TORCH_NCCL_BLOCKING_WAIT": 1}}))
    assert found.false_timeout_probability == 0


def test_fix_changes_every_step_that_sets_the_short_timeout():
    check = {"op": "monitored_barrier", "name": "a.b", "timeout": "1m"}
    scenario = job(*[pause("5m", ranks=1)[0], check] * 2, loop(0, {"op": "all_reduce"}))
    assert simulate(load(scenario, review(scenario).fixes[0].overrides)).status == "completed"


def test_wait_that_only_draws_bring_about_is_placed_at_its_step():
    program = [
        {"op": "init"},
        {"op": "work", "takes": {"median": "8m", "p99": "25m"}},
        {"op": "broadcast", "name": "share"},
    ]
    found = review({"cluster": {"nodes": 8}, "program": program})
    assert {row.step for row in found.timeouts[:2]} == {"share"}


def test_members_of_a_monitored_barrier_wait_under_their_groups_equal_timeout():
    late = {"op": "work", "takes": "100s", "ranks": 1}
    found = rows(review(job(late, {"op": "monitored_barrier"}, stack={"backend": "gloo"})))
    for name in ("monitored_barrier", "process_group"):
        assert found[name].longest_wait_s == pytest.approx(100, abs=0.1)
