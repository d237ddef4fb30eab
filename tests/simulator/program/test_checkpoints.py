import pytest

RESTARTING = {"stack__launcher": "torchrun", "stack__max_restarts": 1, "stack__torch": "2.2"}


def training(write, times=10, more=", async: true"):
    return f"""{{op: loop, times: {times}, body: [
        {{op: work, name: step, takes: 10s}}, {{op: barrier}},
        {{op: checkpoint, takes: {write}{more}}}]}}"""


@pytest.mark.parametrize(
    ("steps", "length_s"),
    [
        (training("4s", more=""), 140),
        (training("4s"), 104),
        (training("15s"), 160),
        (training("4s", times=10**7), 10**8 + 4),
    ],
)
def test_background_write_holds_up_only_the_next_one_and_the_exit(play, steps, length_s):
    assert play(steps).ended_at_s == pytest.approx(length_s, rel=1e-4)


@pytest.mark.parametrize(("dies_at_s", "resumes_after"), [(33, 2), (35, 3)])
def test_background_checkpoint_is_usable_only_once_it_is_written(play, dies_at_s, resumes_after):
    run = play(training("4s"), f"kill ranks=1 after={dies_at_s}", **RESTARTING)
    assert run.status == "completed"
    assert f"checkpoint of pass {resumes_after}" in str(run.timeline)
