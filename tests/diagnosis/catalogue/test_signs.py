"""The catalogue is read back as it is written, in the words of every release."""

from string import Formatter

import pytest

from hangsim.diagnosis import classify, render, wording_of
from hangsim.diagnosis.catalogue.signs import NAMED, SIGNS
from hangsim.diagnosis.postmortem.logs.blocks import SHORTEST_ANCHOR

RELEASES = [f"2.{minor}" for minor in range(14)]
FIELDS = {
    **dict.fromkeys(("rank", "joined", "line", "port", "pid", "sent", "room", "other"), 1),
    **{"timeout_ms": 30_000, "timeout_s": 30, "timeout": "0:00:30", "ran_ms": 30_040, "size": 4},
    **{"seq": 7, "op": "BROADCAST", "numel_in": 8, "numel_out": 8, "verb": "recv", "key": "0"},
    **{"host": "gpu-a", "address": "10.0.0.2<4242>", "keys": "/default_pg/0//cuda//0"},
    **{"prefix": "", "error": "?", "segment": "Ab12Cd", "nccl": "2.20.5", "time": "noon"},
}


def printed(name, torch, **fields):
    text = render(name, torch, **(FIELDS | fields))
    exception = wording_of(name, torch).exception
    return f"{exception}: {text}" if exception else text


def messages(torch):
    """Each with its symptom, and the timeout that it gives."""

    def inner(name, **fields):
        return render(name, torch, **(FIELDS | fields))

    def remote(warning):
        error = inner("remote_error", warning=inner(warning))
        return printed("async_error", torch, work=inner("work"), error=error)

    shm = inner("system_error", warning=inner("shm_full"))
    expiry_s = 30 if int(torch[2:]) >= 5 else None
    yield printed("watchdog_timeout", torch, work=inner("work")), "collective_timeout", 30
    yield printed("gloo_timeout", torch), "collective_timeout", 30
    yield printed("monitored_barrier_all", torch, ranks="1, 2"), "collective_timeout", 30
    yield printed("id_fetch", torch, error=inner("store_timeout")), "store_timeout", expiry_s
    yield printed("id_fetch", torch, error=inner("store_closed")), "store_lost", None
    yield printed("store_closed", torch), "store_lost", None
    yield printed("rendezvous_lost", torch), "store_lost", None
    yield printed("clients_missing", torch, seconds=31), "rendezvous_timeout", 30
    yield printed("no_server", torch), "rendezvous_timeout", 30
    yield printed("store_barrier", torch), "rendezvous_timeout", 30
    yield printed("rendezvous_timeout", torch), "rendezvous_timeout", None
    yield remote("socket_closed"), "peer_lost", None
    yield remote("ib_completion"), "network_error", None
    yield printed("gloo_closed", torch), "peer_lost", None
    yield printed("gloo_refused", torch), "network_error", None
    yield printed("gloo_size", torch), "mismatch", None
    yield printed("call_failed", torch, source="a.cpp:1", error=shm), "shm_exhausted", None
    yield printed("unhandled_cuda_error", torch), "cuda_error", None
    yield printed("cuda_error", torch), "cuda_error", None
    yield printed("oom", torch), "oom", None
    yield printed("not_initialised", torch), "setup_error", None
    yield printed("torchrun_failed", torch, code=-9, local_rank=0), "killed", None
    yield printed("deepspeed_failed", torch, code=-9), "killed", None
    yield printed("srun_failed", torch, how="Killed"), "killed", None
    yield printed("time_limit", torch), "killed", None
    if wording_of("watchdog_stuck", torch):
        yield printed("watchdog_stuck", torch, seconds=30), "heartbeat_timeout", 30


@pytest.mark.parametrize("torch", RELEASES)
def test_each_message_gives_its_symptom_and_timeout(torch, diagnosed):
    for text, symptom, timeout_s in messages(torch):
        diagnosis = diagnosed(text)
        assert (classify(text), diagnosis.symptom) == (symptom, symptom), text
        assert diagnosis.timeout_s == timeout_s, text


def test_echo_is_not_an_error_of_its_own():
    assert classify(render("operations_failed", "2.13")) is None


@pytest.mark.parametrize(
    ("text", "symptom", "timeout_s"),
    [
        ("Timeout waiting for key: default_pg/0//k after 2000 ms", "store_timeout", 2),
        ("Wait timeout", "store_timeout", None),
        ("Operation timed out!", "collective_timeout", None),
    ],
)
def test_timeouts_that_no_scenario_prints_are_known_too(diagnosed, text, symptom, timeout_s):
    diagnosis = diagnosed(f"RuntimeError: {text}")
    assert (diagnosis.symptom, diagnosis.timeout_s) == (symptom, timeout_s)


def test_each_sign_has_a_name_of_its_own():
    assert len(NAMED) == len(SIGNS)


@pytest.mark.parametrize(
    "sign", [s for s in SIGNS if s.symptom and s.phrases], ids=lambda s: s.name
)
def test_error_has_words_long_enough_to_be_found_in_the_middle_of_a_large_log(sign):
    assert max(len(phrase.anchor) for phrase in sign.phrases) >= SHORTEST_ANCHOR


def test_words_and_advice_use_only_the_fields_that_are_filled_in():
    def fields(texts):
        return {field for text in texts for _, field, _, _ in Formatter().parse(text) if field}

    assert fields(sign.says for sign in SIGNS) <= {"who", "length", "call", "peer", "function"}
    assert fields(step for sign in SIGNS for step in sign.advice) <= {"who", "host", "variable"}
