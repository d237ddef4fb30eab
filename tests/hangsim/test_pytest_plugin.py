import re
import subprocess
import sys
from pathlib import Path

import pytest

import hangsim
from hangsim.faultinject import host

SUITE = """
import pytest
from hangsim.faults import Error, Partition

def train():
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()

def test_fails(faultinject):
    faultinject.run(train, faults=[Error(ranks=1, at="barrier")]).expect(status="completed")

def test_is_skipped(faultinject, monkeypatch):
    monkeypatch.setenv("HANGSIM_NO_NAMESPACES", "1")
    faultinject.run(train, faults=[Partition(ranks=1)])

def test_passes(faultinject):
    assert faultinject.run(lambda: 7).results == [7, 7]
"""


def pytest_in(folder, *options):
    command = [sys.executable, "-m", "pytest", "-rs", f"--basetemp={folder / 'tmp'}", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_logs_are_shown_and_kept_only_for_a_test_that_fails(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)

    output = pytest_in(tmp_path)

    assert "1 failed, 1 passed, 1 skipped" in output
    assert "needs a network namespace" in output
    kept = Path(re.search(r"The logs are kept in (.*)", output)[1])
    assert {each.resolve() for each in tmp_path.glob("tmp/*/run1")} == {kept / "run1"}
    assert "error injected by hangsim on rank 1" in (kept / "run1" / "rank1.log").read_text()


def test_suite_that_does_not_use_the_fixture_loads_nothing_heavy(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    ours = {name for name in sys.modules if name.startswith('hangsim')}\n"
        "    assert ours == {'hangsim', 'hangsim.pytest_plugin'}\n"
        "    assert not {'torch', 'pydantic', 'numpy'} & set(sys.modules)\n"
    )

    assert "1 passed" in pytest_in(tmp_path)


def test_ranks_find_the_tests_environment_and_draw_their_own_numbers(faultinject, monkeypatch):
    def look():
        import os

        import torch

        names = ("SET_LATE", "RANK", "LOCAL_RANK", "WORLD_SIZE")
        return [os.environ.get(name) for name in names], torch.rand(1).item()

    faultinject.run(look)
    monkeypatch.setenv("SET_LATE", "yes")
    (first, one), (second, another) = faultinject.run(look).results

    assert [first, second] == [["yes", "0", "0", "2"], ["yes", "1", "1", "2"]]
    assert one != another


def test_misspelt_preload_fails_and_names_the_module(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)

    output = pytest_in(tmp_path, "-k", "test_passes", "-o", "faultinject_preload=json nunpy")

    assert "1 failed" in output
    assert "Importing nunpy failed: ModuleNotFoundError" in output


def needs_cuda():
    import torch

    torch.ones(1).cuda()


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        (["true"], {}, "no rank was seen"),
        ([sys.executable, "-I", "-c", "pass"], {}, "no rank was seen.*-I"),
        (["true"], {"faults": ["kernel_hang"]}, "Use the backend nccl-emulated"),
        (["true"], {"faults": ["watchdog_stall"], "backend": "nccl"}, "cannot be stalled"),
        (needs_cuda, {"backend": "nccl-emulated"}, "needs CUDA itself"),
        (needs_cuda, {"env": {"TORCH_LOGS": "misspelt"}}, "Importing torch failed"),
    ],
    ids=["no ranks", "isolated", "no kernels", "real watchdog", "needs CUDA", "bad variable"],
)
def test_mistake_fails_the_test_and_does_not_skip_it(faultinject, target, options, words):
    with pytest.raises((AssertionError, hangsim.ScenarioError, pytest.skip.Exception)) as raised:
        faultinject.run(target, ranks=1, **options)

    assert raised.type is not pytest.skip.Exception
    raised.match(words)


def test_scripts_own_error_is_not_taken_for_a_lack_of_cuda():
    def job():
        raise KeyError("use_cuda_graphs")

    run = hangsim.inject(job, ranks=1, backend="nccl-emulated", preload=["pytest"])
    run.expect(symptom="user_error")


def test_torch_that_cannot_be_imported_at_all_is_the_hosts_lack(faultinject, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: no such file')")
    host.require_torch()
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(pytest.skip.Exception, match="libcudnn"):
        faultinject.run(needs_cuda, env={"OMP_FOR_A_NEW_SERVER": "1"})
