"""Which of a job's Pythons are forks of one that has torch loaded."""

import contextlib
import sys

from hangsim.faultinject.exploring.trials.runner import Setup, TrialRunner
from hangsim.faultinject.exploring.trials.terms import TrialTerms

SPAWNING = """
import sys
from pathlib import Path

WAS_LOADED = "torch" in sys.modules
import torch
import torch.distributed as dist

def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=1)
    Path(folder, "warm").write_text(str(WAS_LOADED))

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, args=(sys.argv[1],))
"""


def test_spawned_rank_is_a_fork_though_the_interpreter_has_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # As in many containers: it stands for -B.
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    terms = TrialTerms.of([sys.executable, script, "{dir}"], (), None, False, "1h", None, None)
    with contextlib.closing(TrialRunner(terms)) as runner:
        trial = runner.run_healthy(Setup(preload=("torch",)))
        assert (trial.folder / "warm").read_text() == "True"
