import json
import math
import random
from statistics import NormalDist

import pytest

from hangsim import Review, ScenarioError, load, review, simulate
from hangsim.reviewing.pricing.pricer import Pricer
from hangsim.reviewing.wording import markdown

ELASTIC = {
    "rendezvous": "c10d",
    "max_restarts": 1000,
    "env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1},
}
STEP = [{"op": "work", "name": "step", "takes": "1s"}, {"op": "all_reduce"}]
#: What gives 2 nodes the failures of 2,048 at Meta's rate: one in 6,490 s.
OFTEN = 6.5 * 1024


def training(mix="kill", *, steps=883, step=STEP, save=None, saves=3000, nodes=2, **more):
    inner = {"op": "loop", "name": "steps", "times": steps, "body": step}
    checkpoint = {"op": "checkpoint", "name": "save", "takes": "60s"} | (save or {})
    loop = {"op": "loop", "name": "train", "times": saves, "body": [inner, checkpoint]}
    return {
        "cluster": {"nodes": nodes, "ranks_per_node": 2},
        "stack": ELASTIC,
        "failures": {"per_1000_node_days": 2 * OFTEN / nodes, "mix": mix, "restart": "5m"},
        "program": [{"op": "init"}, loop, {"op": "destroy"}],
    } | more


def lost(scenario):
    return review(scenario).goodput.gpu_hours_lost_per_month


@pytest.mark.parametrize(("mix", "ettr"), [("kill", 0.83), ("hang", 0.75)])
def test_worked_case_of_metas_paper(mix, ettr):
    found = review(training(mix, nodes=2048)).goodput
    assert found.ettr == pytest.approx(ettr, abs=0.015)
    assert found.ettr + found.lost_to.total == pytest.approx(1)
    assert found.failures_per_month == pytest.approx(2048 * 6.5 / 1000 * 30)
    assert found.best_checkpoint_interval_s == pytest.approx(883, abs=1)
    assert found.gpu_hours_lost_per_month == pytest.approx((1 - found.ettr) * 4096 * 720)
    assert found.known


@pytest.mark.parametrize(
    ("mix", "changes"),
    [
        ({"kill": 1, "hang": 1}, {"timeouts": {"process_group": "7m"}}),
        (
            {"freeze": 1},
            {"save": {"async": True, "takes": "150s"}, "monitors": [{"timeout": "6m"}]},
        ),
    ],
)
def test_goodput_agrees_with_counting_a_run_with_random_faults(mix, changes):
    step = [{"op": "work", "takes": "5m"}, {"op": "all_reduce"}]
    job = training(mix, steps=3, step=step, saves=450, **changes)
    job["failures"]["restart"] = 0
    # A hang in the first step after a restart is unguarded without these.
    job["stack"] = ELASTIC | {
        "eager_init": True,
        "env": ELASTIC["env"] | {"NCCL_RUNTIME_CONNECT": 0},
    }
    ettr, productive_s, rng = review(job).goodput.ettr, 450 * 3 * 300, random.Random(0)
    wall_s = productive_s / ettr
    faults = [
        f"{rng.choice(list(mix))} ranks={rng.randrange(4)} after={rng.uniform(0, wall_s):.0f}"
        for _ in range(round(wall_s / 6490))
    ]
    run = simulate(load(job, faults=faults))
    assert run.status == "completed"
    assert run.restarts > 55
    assert productive_s / run.ended_at_s == pytest.approx(ettr, abs=0.01)


def test_time_to_notice_is_weighted_by_where_the_job_spends_its_time():
    step = [
        {"op": "work", "takes": "3s"},
        {"op": "all_reduce", "group": "all"},
        {"op": "work", "takes": "1s"},
        {"op": "all_reduce"},
    ]
    job = training("hang", step=step, save={"takes": 0}, groups={"all": "0-3"})
    job["program"].insert(1, {"op": "new_group", "group": "all", "timeout": "2m"})
    pause_s = 60
    assert review(job).goodput.downtime_s == pytest.approx(0.75 * 120 + 0.25 * 600 + pause_s, abs=3)


def test_error_that_comes_during_a_call_strikes_before_the_next_step():
    job = training("error", step=[{"op": "all_reduce", "size": "8GB"}], steps=10**4)
    assert review(job).goodput.downtime_s < 5


def test_hang_in_start_up_counts_once_for_every_restart():
    job = training("hang", timeouts={"job": "12h"})
    job["program"].insert(1, {"op": "work", "name": "load", "takes": "2m"})
    # Nothing guards the first communicator, but for rank 0's id.
    unguarded = 0.75 * 120 / (6490 + 120)
    expected_s = unguarded * (12 * 3600 - 6490) + (1 - unguarded) * 660
    assert review(job).goodput.downtime_s == pytest.approx(expected_s, rel=0.03)


UNGUARDED = ELASTIC | {"env": {"TORCH_NCCL_BLOCKING_WAIT": 1}}


def test_unguarded_hang_costs_what_is_left_of_the_schedulers_limit():
    found = review(training("hang", stack=UNGUARDED, timeouts={"job": "12h"}))
    assert found.goodput.downtime_s == pytest.approx(12 * 3600 - 6490, rel=0.01)
    assert found.goodput.known
    assert {fix.title for fix in found.fixes[:2]} == {
        "Add a heartbeat monitor of 2m",
        "Let the watchdog see more",
    }


def test_job_that_is_put_back_may_outlast_the_schedulers_limit_if_it_saves_in_time():
    job = training(timeouts={"job": "12h"})
    found = review(job)
    assert not found.failures
    assert 0 < max(probe.gone_after_s for probe in found.probes) <= 12 * 3600
    assert review(job | {"timeouts": {"job": "12m"}}).failures == ["job is too short"]


def test_unguarded_hang_without_a_limit_is_said_to_be_uncertain():
    found = review(training("hang", stack=UNGUARDED))
    assert not found.goodput.known
    assert "timeouts.job" in found.summary


def test_job_that_a_timeout_always_kills_never_trains_and_every_fix_mends_that():
    job = training()
    job["program"][1:1] = [{"op": "work", "takes": "25m", "ranks": 0}, {"op": "barrier"}]
    found = review(job)
    assert found.goodput.ettr == 0
    assert found.goodput.lost_to.false_kills > 0.95
    assert found.fixes[0].title == "New timeouts"
    assert all(simulate(load(job, fix.overrides)).status == "completed" for fix in found.fixes)


def test_timeout_that_kills_only_after_training_takes_no_training_away():
    job = training()
    job["program"][2:2] = [{"op": "work", "takes": "25m", "ranks": 0}, {"op": "barrier"}]
    found = review(job)
    assert found.goodput.ettr == pytest.approx(0.83, abs=0.015)
    assert "process_group kills the job once it has trained" in found.summary


def test_false_kill_in_a_checkpoint_loses_the_whole_interval():
    job = training(save={"ranks": 0, "takes": {"median": 100, "p99": 600}})
    job["program"][1]["body"].append({"op": "barrier"})
    job["failures"]["per_1000_node_days"] = 0
    sigma = math.log(6) / NormalDist().inv_cdf(0.99)
    period_s = 883 + 100 * math.exp(sigma**2 / 2)
    killed_s = 0.01 * (883 + 660 + 300)
    found = review(job).goodput
    assert found.lost_to.false_kills == pytest.approx(killed_s / (period_s + killed_s), rel=0.1)
    assert found.best_timeout_s > 600


def test_false_kill_at_start_up_comes_with_every_restart():
    job = training()
    load_model = {"op": "work", "takes": {"median": "10m", "p99": "20m"}, "ranks": 0}
    job["program"][1:1] = [load_model, {"op": "barrier"}]
    life_s, killed_start_s = 6490 + 300, 300 + 660
    expected = killed_start_s / (life_s + killed_start_s)
    assert review(job).goodput.lost_to.false_kills == pytest.approx(expected, rel=0.15)


def test_unknown_odds_are_not_taken_for_zero():
    job = training(
        monitors=[{"timeout": 150}],
        step=[{**STEP[0], "takes": {"median": 9, "p99": 40}}, STEP[1]] * 3,
        steps=30,
    )
    found = review(job).goodput
    assert not found.known
    assert found.ettr_at_least < found.ettr < found.ettr_at_most


def test_timeout_that_costs_least_sets_false_kills_against_slow_notice():
    job = training("hang", save={"takes": {"median": 60, "p99": 300}})
    job["program"][1]["body"].append({"op": "barrier"})
    best_s = review(job).goodput.best_timeout_s
    shorter, best, longer = (
        lost(job | {"timeouts": {"process_group": best_s * factor}}) for factor in (0.6, 1, 1.6)
    )
    assert best < min(shorter, longer)


def test_fixes_are_ranked_and_each_saves_what_it_says():
    job = training({"kill": 0.7, "hang": 0.3}, steps=100, stack={})
    found = review(job)
    saved = [fix.gpu_hours_saved_per_month for fix in found.fixes]
    assert saved == sorted(saved, reverse=True)
    assert sum(each > 0 for each in saved) >= 4
    for fix in found.fixes:
        gained = found.goodput.gpu_hours_lost_per_month - lost(load(job, fix.overrides))
        assert gained == pytest.approx(fix.gpu_hours_saved_per_month, rel=0.03, abs=1), fix.title
    assert f"1. {found.fixes[0].title}: saves" in markdown(found)


def test_checkpoint_after_every_step_is_spread_out_under_the_mix_of_llama_3():
    loop = {"op": "loop", "times": 10**5, "body": [*STEP, {"op": "checkpoint", "takes": 5}]}
    job = training("llama3", program=[{"op": "init"}, loop])
    fix = next(fix for fix in review(job).fixes if fix.title.startswith("Checkpoint every"))
    inner, _ = load(job, fix.overrides).program[1].body
    assert inner.times == pytest.approx(math.sqrt(2 * 5 * 6490), rel=0.03)


@pytest.mark.parametrize("stack", [ELASTIC, {"launcher": "slurm"}])
def test_failures_that_are_timed_once_for_all_timeouts_give_the_same_prices(stack, monkeypatch):
    job = training("llama3", stack=stack, timeouts={"process_group": "30m"})
    shared = review(job)
    monkeypatch.setattr(Pricer, "_headroom_s", lambda *_: 0.0)
    assert review(job) == shared


def test_monitor_is_worth_what_the_job_loses_without_it():
    job = training("hang")
    watched = review(job | {"monitors": [{"name": "nvrx", "timeout": "3m"}]}).goodput
    (worth,) = watched.monitors
    assert worth.gpu_hours_saved_per_month > 0
    assert watched.gpu_hours_lost_per_month + worth.gpu_hours_saved_per_month == pytest.approx(
        lost(job)
    )


def test_best_interval_of_a_background_checkpoint_is_its_write():
    found = review(training(save={"async": True})).goodput
    assert (found.lost_to.checkpoints, found.best_checkpoint_interval_s) == (0, 60)


def test_without_failures_a_probe_still_shows_the_work_that_is_lost():
    found = review(training(failures=None))
    lost_s = {probe.step: probe.work_lost_s for probe in found.probes if probe.fault == "kill"}
    assert (lost_s["init"], lost_s["step"], lost_s["save"]) == pytest.approx((0, 441, 883), abs=1)
    assert json.loads(found.to_json())["goodput"] is None
    assert {fix.gpu_hours_saved_per_month for fix in found.fixes} == {None}


def test_review_with_prices_can_be_read_back():
    found = review(training())
    assert Review.model_validate_json(found.to_json()).goodput == found.goodput


@pytest.mark.parametrize(
    ("failures", "words"),
    [
        ({"mix": {"kil": 1}}, 'failures.mix.kil: "kil" is not a fault. Did you mean "kill"'),
        ({"mix": {"delay": 1}}, "delay need not stop a job"),
        ({"mix": {"kill": -1}}, "is not a weight"),
        ({"mix": {"kill": 0}}, "no fault has a weight"),
        ({"mix": "lama3"}, 'Did you mean "llama3"'),
        ({"per_1000_node_days": "often"}, "is not a number of failures"),
    ],
)
def test_bad_failures_are_refused_with_the_way_out(failures, words):
    with pytest.raises(ScenarioError, match=words):
        load(training(failures={"per_1000_node_days": 1} | failures))
