"""Logs written after public bug reports, and the logs of healthy jobs of the same libraries."""

import json
from pathlib import Path

import pytest

from hangsim.diagnosis.postmortem import diagnose
from hangsim.experiments.reproduction import reproduce

SAMPLES = Path(__file__).parents[1] / "samples"
EXPECTED = json.loads((SAMPLES / "reports" / "expected.json").read_text())
SAVED_AS = {
    "posted": lambda text: text.encode(),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "by kubectl": lambda text: "".join(f"[pod/w-0/main] {x}\n" for x in text.splitlines()).encode(),
    "with blank lines": lambda text: text.replace("\n", "\n\n").encode(),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_report_gets_what_its_label_says(name, diagnosed):
    expected = EXPECTED[name]
    for saved in SAVED_AS.values():
        diagnosis = diagnosed(saved((SAMPLES / "reports" / name).read_text(encoding="utf-8")))
        quotes = (each.text for each in diagnosis.evidence)
        told = " ".join([diagnosis.explanation, *quotes, *diagnosis.next_steps])

        assert diagnosis.symptom in expected["symptom"]
        assert expected["culprits"] in (None, diagnosis.culprits)
        assert [words for words in expected["must_name"] if words not in told] == []
        assert [words for words in expected["must_not_name"] if words in told] == []


@pytest.mark.parametrize("log", sorted(SAMPLES.glob("healthy/*.log")), ids=lambda log: log.stem)
def test_healthy_job_shows_no_failure(log):
    diagnosis = diagnose(log)
    assert (diagnosis.symptom, diagnosis.evidence) == (None, [])


def test_mismatch_in_a_transfer_is_repeated_with_a_collective():
    found = reproduce(diagnose(SAMPLES / "reports" / "nccl-bootstrap-truncated.log"), "repeat")
    assert (list(found.same), list(found.different)) == (["mismatch"], ["op send"])
