import json
import subprocess
import sys

import hangsim

SCRIPT = """#!/bin/bash
#SBATCH --nodes=2 --gpus-per-node=2 --time=4:00:00
srun torchrun --nnodes 2 --nproc-per-node $GPUS train.py
"""


def command(folder, *arguments):
    (folder / "job.sbatch").write_text(SCRIPT)
    words = [sys.executable, "-m", "hangsim", *arguments]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)


def test_import_writes_a_scenario_names_what_is_open_and_replaces_nothing(tmp_path):
    done = command(tmp_path, "import", "job.sbatch", "-o", "job.yaml")
    assert (done.returncode, hangsim.load(tmp_path / "job.yaml").world_size) == (0, 4)
    assert "job.sbatch:3: --nproc-per-node is not resolved" in done.stdout
    assert command(tmp_path, "import", "job.sbatch", "-o", "job.sbatch", "--force").returncode == 2


def test_review_takes_the_script_itself_and_shortens_nothing(tmp_path):
    done = command(tmp_path, "review", "job.sbatch", "--json", "--check")
    review = json.loads(done.stdout)
    assert (done.returncode, review["world_size"]) == (0, 4)
    assert all(row["recommended_s"] == row["value_s"] for row in review["timeouts"])
    assert "$GPUS is not set" in done.stderr
    assert "hangsim import job.sbatch -o job.yaml" in done.stderr
