"""Which of a job's groups are emulated, and what each backend string gives them."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim import faults
from hangsim.faultinject.recording.recorder import record
from hangsim.faultinject.supervisor.backends import script_profile

BOTH = "cpu:gloo,cuda:nccl"
LEAVES = [faults.Delay(ranks=1, at="barrier", duration="5s"), faults.Exit(ranks=1, at="barrier")]
NO_PAUSE = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0}


def barrier_in(group):
    try:
        dist.barrier(group)
    except RuntimeError as error:
        return str(error)
    return "passed"


@pytest.mark.parametrize("default", ["gloo", "nccl"])
def test_group_that_asks_for_gloo_raises_at_its_own_timeout(faultinject, default):
    def job():
        dist.init_process_group(default)
        dist.all_reduce(torch.ones(1))
        dist.monitored_barrier(dist.new_group(backend="gloo", timeout=timedelta(days=10_000)))
        return barrier_in(dist.new_group(backend="gloo", timeout=timedelta(seconds=2)))

    run = faultinject.run(job, faults=LEAVES, backend="nccl-emulated")

    assert "Timed out waiting 2000ms" in run.results[0]


def test_group_that_names_no_backend_is_emulated_like_the_default_group(faultinject):
    def job():
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=timedelta(seconds=2))
        dist.all_reduce(torch.ones(1), group=group)
        return barrier_in(group)

    run = faultinject.run(job, faults=LEAVES, backend="nccl-emulated", env=NO_PAUSE)

    assert run.rank(0).fate == "aborted"


def test_barrier_of_a_group_with_both_backends_is_gloos(faultinject):
    def job():
        dist.init_process_group(BOTH)
        return barrier_in(dist.new_group(timeout=timedelta(seconds=2)))

    run = faultinject.run(job, faults=LEAVES, backend="nccl-emulated")

    assert "Timed out waiting 2000ms" in run.results[0]


@pytest.mark.parametrize(
    ("given", "written", "timeout_s"),
    [("nccl", "nccl", 600), (BOTH, "cuda:nccl,cpu:gloo", 1800), (None, "undefined", 1800)],
)
def test_recording_keeps_the_string_and_its_default_timeout(tmp_path, given, written, timeout_s):
    script = (
        "import torch.distributed as dist\n"
        f"dist.init_process_group({given!r}, store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier(dist.new_group())\n"
    )
    text = record([sys.executable, "-c", script], backend="nccl-emulated").text
    (tmp_path / "job.yaml").write_text(text)

    scenario = hangsim.load(tmp_path / "job.yaml")

    assert (scenario.stack.backend, scenario.timeouts.process_group) == (written, timeout_s)
    assert [step.timeout for step in scenario.program if step.op == "new_group"] == [timeout_s]


@pytest.mark.parametrize(("release", "works"), [("2.13", False), ("2.14", True)])
def test_monitored_barrier_needs_only_a_cpu_backend_from_2_14(release, works):
    backends = script_profile(release, {}).backends

    assert backends["cuda:nccl,cpu:gloo"].has_monitored_barrier == works
    assert not backends["cuda:nccl"].has_monitored_barrier


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("cuda:nccl,cpu:gloo", "nccl-emulated"),
        ("cuda:nccl", "nccl-emulated"),
        ("undefined", "nccl-emulated"),
        ("undefined", "gloo"),
        ("cpu:gloo", "gloo"),
    ],
)
def test_scenario_is_played_with_its_string(backend, mode):
    ops = ["init", "barrier", "all_reduce", "monitored_barrier", "destroy"]
    scenario = {
        "cluster": {"ranks_per_node": 2},
        "stack": {"backend": backend, "launcher": "none"},
        "program": [{"op": op} for op in ops],
    }

    run = hangsim.run(scenario, backend=mode)

    run.expect(status="completed", symptom=None)
    assert any("30m took" in note for note in run.notes)
