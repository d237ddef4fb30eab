import sys
from pathlib import Path

import pytest

import hangsim
from hangsim.faultinject.recording.deeds import Deed
from hangsim.faultinject.recording.folding import FoldedLoop, Item, StepShape, fold
from hangsim.faultinject.recording.interleaving import Interleaver
from hangsim.faultinject.recording.recorder import record
from hangsim.scenarios import walk

SCRIPTS = Path(__file__).parents[1] / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def recorded(folder, command, **options):
    (folder / "job.yaml").write_text(record(command, "job", **options).text)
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


def test_calls_that_look_alike_fold_only_if_one_line_makes_them():
    barriers = [Item(StepShape("barrier"), 0, 0.0, None, site=site) for site in (1, 2, 3, 4, 4, 4)]

    assert [getattr(step, "times", 1) for step in fold(barriers)] == [1, 1, 1, 3]


def test_stages_of_a_pipeline_go_through_each_iteration_together():
    def deed(op, sender):
        return Deed(StepShape(op), 0, 0.0, None, [], lane=("1 0", sender, 1 - sender))

    first, last = [deed("send", 0), deed("recv", 1)], [deed("recv", 0), deed("send", 1)]
    merged = Interleaver({0: first * 3, 1: last * 3})

    assert [list(step.deeds) for step in merged] == [[0], [1], [1], [0]] * 3


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("batch", [("send", "recv"), ("recv", "send")])
def test_batched_ring_on_nccl_is_put_in_an_order_that_completes(ranks, batch):
    def deed(rank, op, n):
        peer = (rank + (1 if op == "send" else -1)) % ranks
        lane = ("1 0", rank, peer) if op == "send" else ("1 0", peer, rank)
        shape = StepShape(op, other=peer, wait=op == "recv", exact_bytes=(n + 1) * 2**24)
        return Deed(shape, 0, 0.0, None, [], lane=lane, is_on_gpu=True, connects=n == 0)

    deeds = {r: [deed(r, op, n) for n in range(3) for op in batch] for r in range(ranks)}
    steps = [
        {"op": s.op, "peer": s.other, "wait": s.wait, "size": s.exact_bytes, "ranks": list(who)}
        for s, who in ((step.shape, step.deeds) for step in Interleaver(deeds))
    ]
    program = [{"op": "init"}, *steps, {"op": "destroy"}]
    scenario = hangsim.load({"cluster": {"ranks_per_node": ranks}, "program": program})

    assert hangsim.simulate(scenario).status == "completed"
    assert sum(len(step["ranks"]) for step in steps if step["wait"]) == 3 * ranks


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


def unrolled(scenario, steps, rank):
    for step in steps:
        if step.op == "loop":
            yield from list(unrolled(scenario, step.body, rank)) * step.times
        elif rank in scenario.ranks_of(step):
            yield step


def test_pipeline_with_uneven_calls_and_a_background_save_completes_as_a_scenario(tmp_path):
    command = [*TORCHRUN, "--nproc-per-node=3", SCRIPTS / "staged.py", tmp_path / "saved"]
    scenario = hangsim.load(recorded(tmp_path, command))

    assert hangsim.simulate(scenario).status == "completed"
    first, middle = (list(unrolled(scenario, scenario.program, rank)) for rank in (0, 1))
    activations = [s.peer for s in middle if s.op == "send" and s.size == 2 * 16 * 4]
    assert (activations.count("next"), activations.count("previous")) == (4 * 3, 4 * 3)
    assert [step.uneven for step in middle if step.op == "all_to_all"] == [True] * 4
    saves = [(step.name, step.is_async) for step in first if step.op == "checkpoint"]
    assert saves == [("save", True), ("keep_weights", False)]
    assert (scenario.recorded.ranks, scenario.has_real_durations) == (3, False)


@pytest.mark.framework
def test_lightning_job_on_fake_gpus_is_recorded_with_its_framework_saves_and_names(tmp_path):
    pytest.importorskip("lightning")
    command = [*TORCHRUN, "--nproc-per-node=2", SCRIPTS / "lit.py", tmp_path / "saved"]
    scenario = hangsim.load(recorded(tmp_path, command, fake_gpus=2))

    steps = list(unrolled(scenario, scenario.program, 0))
    assert hangsim.simulate(scenario).status == "completed"
    assert (scenario.stack.framework, scenario.stack.backend) == ("lightning", "nccl")
    assert [step.backend for step in steps if step.op == "new_group"] == ["gloo"]
    assert [step.op for step in steps].count("checkpoint") == 2
    assert "prepare_data" in [step.name for step in steps]


def test_gpu_sends_are_queued_recvs_are_waited_for_and_work_stays_with_its_rank(tmp_path):
    command = [*TORCHRUN, "--nproc-per-node=2", SCRIPTS / "exchanging.py"]
    scenario = hangsim.load(recorded(tmp_path, command, fake_gpus=2))

    steps = [step for _, step in walk(scenario.program)]
    assert {step.wait for step in steps if step.op == "send"} == {False}
    assert {step.wait for step in steps if step.op == "recv"} == {True}
    assert {str(step.ranks) for step in steps if step.label.startswith("produce")} == {"0"}
    assert hangsim.simulate(scenario).status == "completed"
