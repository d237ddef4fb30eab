import pytest

HAND_OVER = """{op: work, takes: 2s}, {op: store_set, key: ready, ranks: 1},
    {op: store_get, key: ready}, {op: barrier}"""


def test_get_blames_the_rank_that_would_set_the_key(play):
    run = play(HAND_OVER, "hang ranks=1 at=store_set")
    assert (run.symptom, run.culprits, run.detected_at_s) == ("store_timeout", [1], 12)


def test_store_of_its_own_keeps_its_own_timeout(play):
    assert play(HAND_OVER, "hang ranks=1 at=store_set", timeouts__store=300).detected_at_s == 302


def test_lost_store_raises_at_the_next_call_and_spares_collectives(play):
    assert play(HAND_OVER, "store_loss after=1s").symptom == "store_lost"
    collectives = "{op: barrier}, {op: work, takes: 2s}, {op: barrier}"
    assert play(collectives, "store_loss after=1s").status == "completed"


def test_stalled_store_outlasts_every_timeout(play):
    run = play(HAND_OVER, "store_stall after=1s")
    assert (run.status, run.symptom, run.ended_by) == ("hung", None, "deadlock")


def test_store_that_answers_again_lets_the_job_finish(play):
    run = play(HAND_OVER, "store_stall after=1s duration=5s")
    assert run.status == "completed"
    assert run.ended_at_s == pytest.approx(6, abs=0.01)


def test_frozen_host_stalls_its_store(play):
    run = play(HAND_OVER, "freeze ranks=0 after=1s")
    assert (run.status, run.symptom, run.culprits) == ("hung", None, [0])


def test_store_in_the_agent_outlives_rank_0(play):
    steps = "{op: work, takes: 2s, ranks: 1-3}, {op: store_set, key: done, ranks: 1-3}"
    assert play(steps).symptom == "store_lost"
    assert play(steps, stack__launcher="torchrun").status == "completed"


def test_rank_that_skips_init_fails_at_its_first_call(play):
    run = play("{op: barrier}", "skip ranks=3 at=init", stack__launcher="torchrun")
    assert (run.symptom, run.culprits) == ("setup_error", [3])
