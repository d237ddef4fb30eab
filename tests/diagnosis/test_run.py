import json

import pydantic
import pytest

from hangsim import Run, ScenarioError, load, simulate


@pytest.fixture(scope="module")
def failed():
    faults = ["hang ranks=2 at=step nth=31"]
    return simulate(load("destroy-never-returns", {"faults": []}, faults))


def test_saved_run_opens_whole(failed):
    assert Run.from_json(failed.to_json()) == failed


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "cut short .* at line"),
        (lambda text: text.replace('"status"', '"state"'), "status: this key is missing"),
        (lambda text: text.replace('"aborted"', '"gone"'), r'ranks\[0\].fate: "gone" does not'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version: 2 does not fit"),
        (lambda text: text.replace('"ranks": "', '"ranks": "x'), r"ranks\[0\].ranks: "),
        (lambda text: json.dumps([text]), "should be an object"),
    ],
)
def test_damaged_run_is_refused_with_the_place(failed, damage, words):
    with pytest.raises(ScenarioError, match=f"^This is no saved Run: .*{words}") as caught:
        Run.from_json(damage(failed.to_json()))
    assert isinstance(caught.value, pydantic.ValidationError)


def test_times_are_expected_from_the_first_fault(failed):
    failed.expect(status="failed", culprits=[2], detected_within="10m3s", ended_within="11m5s")
    with pytest.raises(AssertionError, match="expected detected within 10m, took 10m2s"):
        failed.expect(detected_within="10m")


def test_unmet_expectation_tells_the_story(failed):
    with pytest.raises(AssertionError) as caught:
        failed.expect(status="completed", symptom=None)
    said = str(caught.value)
    assert "expected status completed, got failed" in said
    assert "expected symptom none, got collective_timeout" in said
    assert "rank 2 was struck by hang" in said
    assert "Watchdog caught collective operation timeout" in said


def test_detected_within_fails_when_nothing_was_detected():
    with pytest.raises(AssertionError, match="nothing was detected"):
        simulate("first-forward-hang").expect(detected_within="1h")


def test_mistyped_expectation_is_not_silently_true(failed):
    with pytest.raises(ScenarioError, match='Did you mean "culprits"'):
        failed.expect(culprit=[2])


def test_runs_agree_across_real_races_only(failed):
    killed, lost = (failed.model_copy(update={"symptom": s}) for s in ("killed", "peer_lost"))
    assert killed.agrees_with(lost)
    assert not killed.agrees_with(failed)
    assert not killed.agrees_with(lost.model_copy(update={"culprits": [1]}))
    store, join = (
        failed.model_copy(update={"symptom": s}) for s in ("store_timeout", "rendezvous_timeout")
    )
    assert not store.agrees_with(join)


def test_exit_code_races_a_lost_peer_only_where_a_rank_exited(failed):
    exited = simulate(load("slow-link", faults=["exit ranks=2 code=3 at=step"]))
    assert exited.symptom == "user_error"
    assert exited.agrees_with(exited.model_copy(update={"symptom": "peer_lost"}))
    raised, lost = (failed.model_copy(update={"symptom": s}) for s in ("user_error", "peer_lost"))
    assert not raised.agrees_with(lost)


def test_story_speaks_of_several_ranks_in_the_plural():
    run = simulate(load("destroy-never-returns", {"faults": []}, ["hang ranks=2-3 at=step"]))
    assert "ranks 2-3 were struck by hang" in run.story()


@pytest.mark.parametrize("codes", [[-6, -15, -6], "-6, -15,-6", {"0,2": -6, 1: "-15"}])
def test_exit_codes_are_expected_rank_by_rank(codes):
    job = {
        "cluster": {"nodes": 1, "ranks_per_node": 3},
        "program": [{"op": "init"}, {"op": "barrier"}, {"op": "all_reduce"}],
    }
    run = simulate(load(job, faults=["hang ranks=1 at=all_reduce"]))
    run.expect(exit_codes=codes)
    with pytest.raises(AssertionError, match="expected exit code -6 of rank 1, got -15"):
        run.expect(exit_codes=-6)
    with pytest.raises(AssertionError, match="expected 2 exit codes"):
        run.expect(exit_codes=[-6, -15])


def test_recovery_is_expected_from_the_first_fault(failed):
    simulate("elastic-restart").expect(recovered_within="1h")
    with pytest.raises(AssertionError, match="expected recovered within 1ms, took"):
        simulate("elastic-restart").expect(recovered_within="1ms")
    with pytest.raises(AssertionError, match="but it did not recover"):
        failed.expect(recovered_within="1h")


def test_steps_lost_cannot_be_expected_without_an_optimizer(failed):
    with pytest.raises(AssertionError, match="that is unknown"):
        failed.expect(steps_lost=100)
