import pytest

from hangsim import ScenarioError, load, review, run, simulate


def job(*monitors, takes="10s", times=20, **more):
    body = [{"op": "work", "name": "step", "takes": takes}, {"op": "all_reduce"}]
    program = [{"op": "init"}, {"op": "loop", "times": times, "body": body}, {"op": "destroy"}]
    return {"cluster": {"ranks_per_node": 4}, "monitors": list(monitors), "program": program} | more


def order(scenario):
    return [trap.text for trap in review(scenario).traps if trap.kind == "timer_order"]


def test_monitor_that_is_too_short_is_cured_by_its_fix():
    scenario = job({"name": "nvrx", "timeout": "5m"}, takes="6m")
    found = review(scenario)
    row = next(row for row in found.timeouts if row.name == "nvrx")
    assert (row.verdict, row.step, round(row.longest_wait_s)) == ("too_short", "step", 360)
    assert simulate(load(scenario, found.fixes[0].overrides)).status == "completed"


def test_monitor_leaves_no_hang_unguarded():
    assert review(job()).unguarded
    assert not review(job({"timeout": "5m"})).unguarded


def test_chance_that_a_monitor_kills_a_healthy_run_agrees_with_counting():
    scenario = job({"timeout": 30}, takes={"median": 10, "p99": 30}, times=12)
    killed = sum(simulate(scenario | {"seed": seed}).symptom is not None for seed in range(60))
    found = review(scenario)
    assert found.false_timeout_known
    assert found.false_timeout_probability == pytest.approx(1 - 0.99**48, abs=0.01)
    assert found.false_timeout_probability == pytest.approx(killed / 60, abs=0.15)


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (job({"name": "m", "timeout": "5m"}), "process_group (10m) and store (10m) can never"),
        (job({"name": "m", "timeout": "20m"}), "m (20m) can never fire first in steady training"),
        (job(timeouts={"job": "12m"}), "rendezvous (15m) can never fire first: the scheduler's"),
        (
            job({"name": "a", "timeout": "3m", "scope": "thread"}, {"name": "b", "timeout": "2m"}),
            "a (3m) can never fire first: b (2m) always does",
        ),
    ],
)
def test_timer_that_can_never_fire_first_is_flagged(scenario, words):
    assert words in order(scenario)[0]


def test_monitor_beside_a_rank_is_not_shadowed_by_a_thread_that_can_freeze():
    scenario = job(
        {"name": "a", "timeout": "2m", "scope": "thread"}, {"name": "b", "timeout": "3m"}
    )
    assert not any(text.startswith("b ") for text in order(scenario))
    assert not order(job())


@pytest.mark.parametrize(
    ("monitor", "words"),
    [
        ({"name": "m"}, r"monitors\[0\].timeout: this key is missing"),
        ({"timeout": "5m", "scope": "node"}, r'monitors\[0\].scope: "node" is not'),
        ({"timeout": "5m", "name": "heartbeat"}, "another timeout or a group is called"),
    ],
)
def test_bad_monitor_is_refused_at_its_place(monitor, words):
    with pytest.raises(ScenarioError, match=words):
        load(job(monitor))


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (job({"timeout": "5m"}), "cannot play monitors"),
        (job(program=[{"op": "checkpoint", "async": True}]), "cannot play a checkpoint with async"),
    ],
)
def test_real_processes_refuse_what_they_cannot_play(scenario, words):
    with pytest.raises(ScenarioError, match=words):
        run(scenario)
