"""What a review shows and advises agrees with its own figures, and with the next review."""

import re

import pytest
import yaml

from hangsim import load, review, simulate
from hangsim.reports.pages import review_page
from hangsim.reviewing.probe_table import StepNames, probe_rows
from hangsim.reviewing.wording import markdown, timeout_rows
from hangsim.scenarios.units import parse_duration

FAILURES = {"per_1000_node_days": 100, "mix": {"kill": 0.7, "hang": 0.3}, "restart": "5m"}
STEP = [{"op": "work", "name": "step", "takes": 2}, {"op": "all_reduce", "name": "gradients"}]
SAVE = {"op": "checkpoint", "name": "save", "takes": {"median": 90, "p99": 240}, "ranks": 0}
EPOCH = [{"op": "loop", "times": 3500, "body": STEP}, SAVE, {"op": "barrier"}]
JOB = {
    "cluster": {"nodes": 4, "ranks_per_node": 2},
    "stack": {"launcher": "slurm"},
    "timeouts": {"process_group": "30m", "job": "48h"},
    "program": [
        {"op": "init"},
        {"op": "work", "name": "load", "takes": {"median": "4m", "p99": "9m"}},
        {"op": "barrier"},
        {"op": "loop", "times": 20, "body": EPOCH},
        {"op": "destroy"},
    ],
}
PRICED = JOB | {"failures": FAILURES}


@pytest.fixture(scope="module")
def unpriced():
    return review(JOB)


@pytest.fixture(scope="module")
def priced():
    return review(PRICED)


def fix_named(found, start):
    (fix,) = (fix for fix in found.fixes if fix.title.startswith(start))
    return fix


def test_each_probe_is_in_one_row_whose_times_are_near_its_own(unpriced):
    names, rows = StepNames(unpriced.probes), probe_rows(unpriced)
    later = [probe for probe in unpriced.probes if not (probe.reason or probe.first_pass)]
    assert {probe.gone_after_s > 40 * 3600 for probe in later} == {True, False}
    for probe in later:
        verb = "hangs" if probe.fault == "hang" else "dies"
        who = {
            f"{each} {verb}" for each in ("any rank", "a non-zero rank" if probe.rank else "rank 0")
        }
        name = names.listed([probe])
        (row,) = (row for row in rows if row[0] in who and name in row[1].split(", "))
        assert parse_duration(row[3]) == pytest.approx(probe.gone_after_s, rel=0.12, abs=5)
        noticed_s = parse_duration(row[2].split()[0])
        assert noticed_s == pytest.approx(probe.noticed_after_s, rel=0.12, abs=5)


def test_steps_of_one_name_are_told_apart_in_every_form(unpriced):
    for text in (markdown(unpriced), review_page(unpriced)):
        assert "barrier after load" in text
        assert "barrier after save" in text
    assert re.search("in barrier after (load|save)$", timeout_rows(unpriced)[0][2])


def test_steps_that_also_follow_the_same_name_are_told_apart_by_their_path():
    found = review({"cluster": {"nodes": 2}, "program": [{"op": "init"}, *[{"op": "barrier"}] * 3]})
    assert list(StepNames(found.probes).repeated.values()) == [
        "barrier after init",
        "barrier at program[2]",
        "barrier at program[3]",
    ]


@pytest.mark.parametrize("title", ["Set the timeout", "Add a heartbeat monitor"])
def test_timer_that_is_offered_states_its_risk_and_passes_the_next_review(priced, title):
    fix = fix_named(priced, title)
    assert "a chance of" in fix.outcome
    again = review(load(PRICED, fix.overrides))
    assert not {row.verdict for row in again.timeouts} & {"tight", "too_short"}
    assert not [each for each in again.fixes if each.title.startswith(title)]


def test_cheapest_timeout_is_shown_with_its_risk_and_raising_it_is_called_a_trade(priced):
    goodput = priced.goodput
    assert goodput.best_timeout_s < goodput.safe_timeout_s
    assert re.search(r"kills up to [\d.]+% of healthy runs. The cheapest safe", markdown(priced))
    risky = review(load(PRICED, {"timeouts.process_group": goodput.best_timeout_s}))
    assert risky.false_timeout_probability == pytest.approx(goodput.best_timeout_risk, rel=0.1)
    longer = fix_named(risky, "New timeouts")
    assert longer.gpu_hours_saved_per_month < 0
    assert "buys safety" in longer.outcome


def test_review_without_a_price_gives_the_line_that_gets_one(unpriced, priced):
    (line,) = re.findall("`failures: (.*)`", "\n".join(unpriced.notes))
    assert review(load(JOB, {"failures": yaml.safe_load(line)})).goodput.ettr > 0.9
    assert "`failures:" not in "".join(priced.notes)


@pytest.mark.parametrize("more", [{}, {"guessed": True, "failures": FAILURES}])
def test_srun_is_told_to_end_the_job_even_without_a_price(more):
    fix = fix_named(review(JOB | more), "End all nodes")
    mended = load(JOB | more, fix.overrides)
    assert simulate(load(mended, faults=["kill ranks=7 at=load"])).ended_at_s < 120
    assert fix.title not in [each.title for each in review(mended).fixes]


def test_start_up_takes_as_long_with_a_price_as_without(unpriced, priced):
    (without,) = re.findall(r"start-up takes (\w+) \(.*4m at the medians", unpriced.summary)
    assert f"Start-up alone takes {without} " in "".join(priced.notes)


@pytest.mark.parametrize(
    ("framework", "interval", "background"),
    [
        (None, "if step % ", "async_save("),
        ("lightning", "every_n_train_steps=", "AsyncCheckpointIO()"),
        ("megatron", "--save-interval ", "--async-save"),
        ("torchtitan", "--checkpoint.interval=", "--checkpoint.async_mode=async"),
        ("deepspeed", "if step % ", '"decoupled": True'),
        ("transformers", "save_steps=", "transformers has no setting"),
    ],
)
def test_checkpoint_lines_are_the_frameworks_own(framework, interval, background):
    epoch = [EPOCH[0], SAVE | {"takes": 90}]
    program = [{"op": "init"}, {"op": "loop", "times": 20, "body": epoch}]
    changes = {"stack.framework": framework, "failures.per_1000_node_days": 1000}
    found = review(load(PRICED | {"program": program}, changes))
    sooner = fix_named(found, "Checkpoint every")
    steps = sooner.overrides["program[1].body[0].times"]
    assert f"{interval}{steps}" in sooner.lines[0]
    assert background in "\n".join(fix_named(found, "Write checkpoints").lines)
