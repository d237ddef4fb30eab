"""Holds fake GPUs to what a real one did with the same scripts: an H200, with torch 2.11."""

import json
import re
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
OBSERVED = json.loads((JOBS / "observed.json").read_text())
NAMES = [pytest.param(it, marks=[pytest.mark.framework] * (it == "hf_trainer")) for it in OBSERVED]
#: A real rank spends up to 8 s on a C++ stack trace, and a second or two on leaving.
SLACK_S = 12
#: The timeout is 20 s, and the watchdog aborts 60 s after it.
ABORTING_AFTER_S = 70
#: A job that was still there after some minutes counts as hung.
WATCHED_S = 300


def said_by_rank(output):
    said = {}
    for rank, at, text in re.findall(r"^SAY (\d+) ([\d.]+) (.*)$", output, re.MULTILINE):
        said.setdefault(int(rank), []).append((float(at), text))
    return said


@pytest.mark.parametrize("name", NAMES)
def test_healthy_job_finishes(name, run_job, capsys):
    observed = OBSERVED[name]
    run = run_job(name, observed["ranks"], env={"HEALTHY": 1})
    run.expect(status="completed")
    last = [each[-1][1] for each in said_by_rank(capsys.readouterr().out).values()]
    assert last == [observed["healthy_last_said"]] * observed["ranks"]


@pytest.mark.parametrize("name", NAMES)
def test_troubled_job_stops_where_it_did_on_a_gpu(name, run_job, capsys):
    observed = OBSERVED[name]["troubled"][0]
    run = run_job(name, OBSERVED[name]["ranks"], env={"TIMEOUT_S": 20}, deadline=WATCHED_S)
    said = said_by_rank(capsys.readouterr().out)
    hung_at = min(at for each in said.values() for at, text in each if text == "hangs")
    assert run.status == observed["status"], run.story()
    exit_codes = {rank: row.exit_code for row in run.ranks for rank in row.ranks}
    for rank, expected in enumerate(observed["ranks"]):
        aborting_from = hung_at + ABORTING_AFTER_S
        is_aborted = expected["exit_code"] == -6
        before = [each for each in said[rank] if not is_aborted or each[0] < aborting_from]
        aborting = [text for _, text in said[rank][len(before) :]]
        assert before[-1][1] == expected["last_said"]
        assert before[-1][0] - hung_at == pytest.approx(expected["at_s"], abs=SLACK_S)
        # How far a woken thread gets is a race against the abort.
        assert aborting[:1] == expected["said_while_aborting"][:1]
        assert (exit_codes[rank] or None) == expected["exit_code"], run.story()


def test_the_host_blocks_in_the_calls_that_blocked_it_on_a_gpu(run_job, capsys):
    run_job("probes", env={"TIMEOUT_S": 60}, deadline="2h").expect(status="completed")
    found = re.search(r"^{.*}$", capsys.readouterr().out, re.MULTILINE)
    assert json.loads(found[0]) == json.loads((JOBS / "probes.json").read_text())


def test_each_type_is_reduced_as_it_was_on_a_gpu(run_job, capsys):
    run_job("reductions").expect(status="completed")
    found = re.search(r"^{.*}$", capsys.readouterr().out, re.MULTILINE)
    assert json.loads(found[0]) == json.loads((JOBS / "reductions.json").read_text())
