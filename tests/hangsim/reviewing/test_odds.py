"""The chance of a false kill, against closed forms and against simulated runs."""

import json
import math
import random
from statistics import NormalDist

import numpy as np
import pytest
from typer.testing import CliRunner

from hangsim import load, review, simulate
from hangsim.cli import app
from hangsim.reports.pages import review_page
from hangsim.reviewing.health import Health
from hangsim.reviewing.wording import markdown

WATCHDOG_LAG_S = 0.05
above = np.vectorize(lambda score: math.erfc(score / math.sqrt(2)) / 2)


def work(median, p99, **more):
    return {"op": "work", "takes": {"median": median, "p99": p99}} | more


def call(op, **more):
    return {"op": op} | more


def loop(times, *body):
    return {"op": "loop", "times": times, "body": list(body)}


def stage(step, **more):
    return [call("recv", peer="previous", **more), step, call("send", peer="next", **more)]


def job(ranks, *steps, backend="nccl", group_timeout="1d", **timeouts):
    groups = {"near": {"size": 2}, "far": {"stride": 2}}
    made = [call("new_group", group=name, timeout=group_timeout) for name in groups]
    first_uses = [call("barrier", group=name) for name in (*groups, None)]
    return {
        "cluster": {"nodes": max(1, ranks // 8), "ranks_per_node": min(ranks, 8)},
        "stack": {"backend": backend},
        "groups": groups,
        "timeouts": timeouts,
        "program": [call("init"), *made, *first_uses, *steps, call("destroy")],
    }


def sigma(median, p99):
    return math.log(p99 / median) / NormalDist().inv_cdf(0.99)


def range_exceeds(median, p99, ranks, gap_s):
    """The textbook integral over the earliest of some log-normals."""
    scores = np.linspace(-9, 6, 601)
    earliest = median * np.exp(sigma(median, p99) * scores)
    later, too_late = above(scores), above(np.log((earliest + gap_s) / median) / sigma(median, p99))
    density = ranks * np.exp(-(scores**2) / 2) / math.sqrt(2 * math.pi) * later ** (ranks - 1)
    any_too_late = -np.expm1((ranks - 1) * np.log1p(-np.minimum(too_late / later, 1 - 1e-16)))
    return float((density * any_too_late).sum() * (scores[1] - scores[0]))


def in_any(*chances_and_counts):
    return -math.expm1(sum(n * math.log1p(-min(p, 1 - 1e-12)) for p, n in chances_and_counts))


def value_with(chance, chance_at):
    low, high = 1e-3, 1e7
    for _ in range(22):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if chance_at(middle) > chance else (low, middle)
    return high


def close_to(chance):
    return pytest.approx(chance, abs=0.01, rel=0.1)


def chance_of(scenario):
    return Health(load(scenario)).chance_as_set


@pytest.fixture(scope="module")
def rare_save():
    layers = loop(58, work("40ms", "120ms"), call("all_to_all", group="near"))
    epoch = [loop(500, layers, call("all_reduce")), work(60, 180), call("barrier")]
    return review(job(64, loop(6400, *epoch), group_timeout="10m"))


def test_many_short_random_steps_do_not_hide_a_rare_long_one(rare_save):
    exact = in_any((range_exceeds(60, 180, 64, 600), 6400))
    assert exact == pytest.approx(0.144, abs=0.001)
    assert rare_save.false_timeout_probability == pytest.approx(exact, rel=0.01)
    assert rare_save.false_timeout_known
    assert rare_save.failures == ["process_group is too short"]


def test_trade_and_recommendation_follow_the_closed_form(rare_save):
    def exact(value_s):
        return in_any((range_exceeds(60, 180, 64, value_s), 6400))

    for trade in rare_save.trade:
        assert trade.false_timeout_probability == pytest.approx(exact(trade.value_s), rel=0.02)
    row = rare_save.timeouts[0]
    assert row.longest_wait_s == pytest.approx(value_with(0.5, exact), rel=0.01)
    assert exact(row.recommended_s) < 1e-4


@pytest.mark.parametrize("seed", range(30))
def test_chance_is_the_closed_form_over_nested_loops_with_mixed_durations(seed):
    rng = random.Random(seed)
    ranks = rng.choice([2, 4, 8, 64, 1024, 16384] if seed % 3 == 0 else [2, 4, 8, 64])
    closed_forms = []

    def block(depth, runs):
        steps = []
        for _ in range(rng.randint(1, 2)):
            median = 10 ** rng.uniform(-2, 2) / runs**0.3
            p99 = median * rng.choice([1.1, 1.5, 3, 10])
            alone = rng.random() < 0.3
            steps += [work(median, p99, **({"ranks": 1} if alone else {})), call("barrier")]
            closed_forms.append((median, p99, alone, runs))
        if depth:
            times = rng.choice([1, 2, 7, 100, 1000])
            steps.insert(2 * rng.randint(0, 1), loop(times, *block(depth - 1, runs * times)))
        return steps

    def exact(wait_s):
        def once(median, p99, alone):
            if alone:
                return float(above(math.log(wait_s / median) / sigma(median, p99)))
            return range_exceeds(median, p99, ranks, wait_s)

        return in_any(*((once(*form), runs) for *form, runs in closed_forms))

    steps = block(rng.randint(1, 3), 1)
    wait_s = max(1.0, value_with(rng.choice([1e-6, 1e-4, 0.01, 0.2, 0.6, 0.99]), exact))
    found = chance_of(job(ranks, *steps, process_group=wait_s - WATCHDOG_LAG_S))
    assert found.is_known
    assert found.best == pytest.approx(exact(wait_s), rel=0.05, abs=1e-9)


def test_random_steps_between_two_collectives_add_up():
    rng = np.random.default_rng(0)
    steps = [(10, 15, 30), (5, 60, 1), (40, 50, 1)]
    sums = sum(
        (median * np.exp(sigma(median, p99) * rng.standard_normal((n, 4, 40_000)))).sum(axis=0)
        for median, p99, n in steps
    )
    exact = in_any(((np.ptp(sums, axis=0) > 70).mean(), 5))
    body = [loop(n, work(median, p99)) for median, p99, n in steps]
    found = chance_of(job(4, loop(5, *body, call("barrier")), process_group=70))
    assert 0.1 < exact < 0.9
    assert found.best == pytest.approx(exact, abs=0.015)


def test_ranks_drift_apart_over_a_billion_iterations():
    spread = sigma(0.01, 0.02) ** 2
    deviation_s = 0.01 * math.sqrt(1e9 * math.exp(spread) * math.expm1(spread))
    exact = 2 * NormalDist(0, deviation_s * math.sqrt(2)).cdf(-200)
    found = chance_of(job(2, loop(10**9, work(0.01, 0.02)), call("barrier"), process_group=200))
    assert found.best == pytest.approx(exact, rel=0.02)


def test_time_limit_is_set_against_the_sum_of_all_iterations():
    spread = sigma(10, 20) ** 2
    mean_s = 10_000 * 10 * math.exp(spread / 2)
    total = NormalDist(mean_s, mean_s * math.sqrt(math.expm1(spread) / 10_000))
    steps = loop(10_000, work(10, 20, ranks=0), call("barrier"))
    found = chance_of(job(4, steps, job=total.inv_cdf(0.7)))
    assert found.is_known
    assert found.best == close_to(0.3)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_sampling_finds_a_rare_long_step_among_many_short_ones(backend):
    short = loop(20, *stage(work("1ms", "3ms")), call("all_reduce", wait=False))
    steps = loop(10**6, short, work(20, 100, ranks=2), call("all_reduce"))
    found = chance_of(job(4, steps, backend=backend, process_group=700))
    assert found.is_known
    assert found.best == close_to(in_any((above(math.log(700 / 20) / sigma(20, 100)), 10**6)))


def test_late_rank_that_trips_two_groups_is_counted_once():
    slow = work(20, 100, ranks=0)
    body = [slow, call("barrier", group="near"), work(1, 1.1), call("barrier", group="far")]
    found = chance_of(job(4, loop(10**6, *body), group_timeout=700))
    assert found.is_known
    assert found.best == close_to(in_any((above(math.log(700 / 20) / sigma(20, 100)), 10**6)))


SLOW = work(100, 300)
WITHOUT_CLOSED_FORM = {
    "gloo's ring": job(8, loop(5, SLOW, call("all_reduce")), backend="gloo", process_group=220),
    "gloo's tree": job(6, loop(3, SLOW, call("broadcast")), backend="gloo", process_group=200),
    "crossing groups": job(
        4,
        loop(5, SLOW, call("barrier", group="near"), SLOW, call("barrier", group="far")),
        group_timeout=280,
    ),
    "queued calls": job(
        4, loop(5, SLOW, call("all_reduce", wait=False)), call("sync"), process_group=300
    ),
    "full buffers": job(2, loop(12, *stage(SLOW, size="4MiB")), process_group=220),
    "a key and a new timeout": job(
        4,
        SLOW,
        call("store_set", key="k", ranks=0),
        call("store_get", key="k"),
        call("set_timeout", timeout=200),
        SLOW,
        call("barrier"),
        store=100,
    ),
}


@pytest.mark.parametrize("name", WITHOUT_CLOSED_FORM)
def test_chance_is_the_share_of_simulated_runs_that_are_killed(name):
    scenario, runs = load(WITHOUT_CLOSED_FORM[name]), 120
    seeded = (scenario.model_copy(update={"seed": seed}) for seed in range(runs))
    share = sum(simulate(each).symptom is not None for each in seeded) / runs
    found = Health(scenario).chance_as_set
    assert 0.1 < share < 0.9
    assert found.is_known
    assert found.best == pytest.approx(share, abs=3 * math.sqrt(share * (1 - share) / runs))


def test_sampling_finds_the_iteration_in_which_all_stages_are_slow():
    edges = np.arange(0.25, 1000, 0.5)
    masses = -np.diff(above(np.log(edges / 100) / sigma(100, 150)))
    of_two = np.convolve(masses, masses)
    rest_s = np.maximum(510 - 0.5 * np.arange(2, len(of_two) + 2), 1e-9)
    exact = in_any((of_two @ above(np.log(rest_s / 100) / sigma(100, 150)), 10**6))
    steps = loop(10**6, *stage(work(100, 150, ranks="1-3")), call("all_reduce"))
    found = chance_of(job(4, steps, process_group=510))
    assert 0.05 < exact < 0.95
    assert found.is_known
    assert found.best == close_to(exact)


@pytest.fixture(scope="module")
def slow_and_fast():
    """The call is queued, so it is sampled. One rank must be very slow as another is very fast."""
    steps = loop(10**8, work(20, 21), call("all_reduce", wait=False), call("sync"))
    return job(8, steps, process_group=3.85)


def test_bounds_of_an_unknown_chance_hold_the_true_one(slow_and_fast):
    exact = in_any((range_exceeds(20, 21, 8, 3.85 + WATCHDOG_LAG_S), 10**8))
    found = review(slow_and_fast)
    assert 0.05 < exact < 0.95
    assert not found.false_timeout_known
    assert abs(found.false_timeout_probability - exact) <= found.false_timeout_error
    assert "an unknown chance, between" in markdown(found)
    assert "an unknown chance, between" in review_page(found)
    assert "The dashed lines are its bounds" in review_page(found)


def test_check_fails_on_an_unknown_chance(slow_and_fast, tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(slow_and_fast))
    result = CliRunner().invoke(app, ["review", str(path), "--check", "--json"])
    assert result.exit_code == 1
    assert '"false_timeout_known": false' in result.output
    assert "is unknown, and may be 1% or more" in " ".join(result.output.split())


def test_buffers_bound_the_waits_of_a_loop_that_never_meets():
    steps = loop(10**6, work(1, 2), call("broadcast"))
    found = chance_of(job(4, steps, call("barrier")))
    assert found.is_known
    assert found.high < 1e-4


def test_review_is_the_same_each_time():
    scenario = WITHOUT_CLOSED_FORM["crossing groups"]
    assert chance_of(scenario) == chance_of(scenario)
