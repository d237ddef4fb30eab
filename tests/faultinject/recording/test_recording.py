import sys
from pathlib import Path

import pytest

import hangsim
from hangsim.faultinject.recording.folding import FoldedLoop, Item, StepShape, fold
from hangsim.faultinject.recording.recorder import record
from hangsim.scenarios import walk

SCRIPTS = Path(__file__).parents[1] / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def recorded(folder, command):
    (folder / "job.yaml").write_text(record(command, "job").text)
    return folder / "job.yaml"


def unfolded(steps):
    return "".join(
        unfolded(step.body) * step.times if isinstance(step, FoldedLoop) else step.shape.op
        for step in steps
    )


@pytest.mark.parametrize(
    ("ops", "lines"),
    [
        ("i" + "abc" * 1000 + "d", 3),
        (("ab" * 50 + "e") * 20, 1),
        ("abcdefg", 7),
        ("aab" * 9 + "aa", 3),
    ],
    ids=["flat", "nested", "no-repeats", "ragged-end"],
)
def test_folding_keeps_every_step_in_few_lines(ops, lines):
    folded = fold([Item(StepShape(op), 0, 0.0, None) for op in ops])

    assert (unfolded(folded), len(folded)) == (ops, lines)


def test_recorded_ddp_job_fails_in_the_simulator_as_it_does_under_inject(tmp_path):
    command = [*TORCHRUN, "--nproc-per-node=2", SCRIPTS / "train.py"]
    fault = "hang ranks=1 at=all_reduce nth=4"
    job = recorded(tmp_path, command)

    simulated = hangsim.simulate(hangsim.load(job, {"timeouts.process_group": "3s"}, [fault]))
    real = hangsim.inject(command, faults=[fault], cap_timeouts="3s", deadline="5m")

    real.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert simulated.agrees_with(real)


def test_groups_timeouts_loops_and_one_ranks_work_are_written_so_that_they_scale(tmp_path):
    job = recorded(tmp_path, [*TORCHRUN, "--nproc-per-node=4", SCRIPTS / "meshed.py"])

    scenario = hangsim.load(job, {"cluster.nodes": 128})
    steps = [step for _, step in walk(scenario.program)]
    load = next(step for step in steps if step.name == "load_model")
    assert (list(load.ranks), load.takes > 1) == ([0], True)
    assert scenario.timeouts.process_group == 120
    assert [step.timeout for step in steps if step.op == "new_group"] == [1800, 45]
    assert {scenario.layout(name).size for name in scenario.groups} == {2, 256}
    assert max(step.times for step in steps if step.op == "loop") >= 50
    assert hangsim.simulate(scenario).status == "completed"


def test_job_that_fails_is_not_recorded():
    recording = record([sys.executable, "-c", "raise SystemExit(3)"], "job")

    assert recording.text is None
    assert "init_process_group" in recording.notes[0]
