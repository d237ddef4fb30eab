import pytest

from hangsim import load, review

JOB = {
    "cluster": {"ranks_per_node": 2},
    "stack": {"backend": "gloo"},
    "program": [
        {"op": "init"},
        {"op": "work", "name": "load_model", "takes": "2s", "ranks": 0},
        {"op": "loop", "times": 3, "body": [{"op": "all_reduce"}]},
    ],
}


def test_review_of_a_recording_asks_for_real_durations_and_shortens_nothing():
    assert review(JOB).timeouts[0].verdict == "too_long"

    found = review(JOB | {"recorded": {"ranks": 2, "took": "9s"}})

    assert all(row.recommended_s == row.value_s for row in found.timeouts)
    assert not found.timeouts[0].verdict_known
    assert not any("timeout" in str(fix.overrides) for fix in found.fixes)
    assert "2 ranks and 9s" in found.summary
    assert "loading, saving and evaluating" in " ".join(found.notes)


def test_request_names_the_saves_and_then_the_longest_steps():
    brief = [{"op": "work", "name": f"step_{n}", "takes": "5ms"} for n in range(9)]
    program = [*brief, *JOB["program"], {"op": "checkpoint", "name": "save"}]
    notes = review(JOB | {"guessed": True, "program": program}).notes
    assert "(save, load_model, step_0, " in " ".join(notes)


@pytest.mark.parametrize(
    ("framework", "line"),
    [
        (None, 'dist.init_process_group("gloo", timeout=timedelta(hours=2))'),
        ("transformers", "ddp_timeout=7200"),
        ("lightning", "DDPStrategy(timeout=timedelta(hours=2))"),
        ("accelerate", "InitProcessGroupKwargs(timeout=timedelta(hours=2))"),
        ("deepspeed", "deepspeed.init_distributed(timeout=timedelta(hours=2))"),
        ("megatron", "--distributed-timeout-minutes 120"),
        ("torchtitan", "--comm.init_timeout_seconds=7200"),
    ],
)
def test_timeout_that_is_too_short_is_raised_in_the_frameworks_words(framework, line):
    changes = {"load_model.takes": "1h", "stack.framework": framework, "guessed": True}
    assert line in review(load(JOB, changes)).fixes[0].lines[0]


def test_recording_with_failures_leads_with_what_it_needs_and_not_with_a_price():
    found = review(JOB | {"guessed": True, "failures": {"per_1000_node_days": 5, "restart": "5m"}})

    assert found.summary.startswith("The durations are guesses. To learn what failures cost")
    assert found.summary.count("durations") == 1
    assert "failures a month" not in found.summary
    assert not found.goodput.known
