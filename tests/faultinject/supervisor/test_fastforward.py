"""Fast-forward as an option: what it refuses, and what it does without its library."""

import json
import os
import subprocess
import sys

import pytest

import hangsim
from hangsim.cli.commands.doctor import doctor
from hangsim.faultinject import host
from hangsim.faultinject.errors import UnfitJobError
from hangsim.faultinject.keeper.clock import library

NOTHING = [sys.executable, "-c", "pass"]
BUILT = library.PATH


@pytest.fixture
def no_library(monkeypatch, tmp_path):
    """As after an install on a host with no compiler."""
    monkeypatch.setattr(library, "PATH", tmp_path / "preload.abi3.so")
    monkeypatch.setattr(library, "SOURCE", tmp_path / "preload.c")
    host._try_the_clock.cache_clear()
    yield
    host._try_the_clock.cache_clear()


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        (NOTHING, {"backend": "nccl"}, "whether a GPU is at work"),
        (NOTHING, {"run_dir": "shared"}, "--run-dir joins several"),
        (NOTHING, {"faults": ["partition ranks=1"]}, "the kernel's own timers"),
        (NOTHING, {"backend": "nccl-emulated", "deadline": "1000h"}, "can wait for"),
        (["torchrun", "--nnodes=2", "train.py"], {}, "asks for 2 nodes"),
        (["torchrun", "--nnodes", "3:4", "train.py"], {}, "asks for 3 nodes"),
        (["torchrun", "train.py"], {"env": {"PET_NNODES": 8}}, "asks for 8 nodes"),
        (["env", "A=1", "B=2", "deepspeed", "--num_nodes=2", "train.py"], {}, "asks for 2 nodes"),
        (["env", "accelerate", "launch", "--num_machines", "4", "t.py"], {}, "asks for 4 nodes"),
    ],
)
def test_what_the_clock_cannot_reach_is_refused(monkeypatch, tmp_path, command, options, reason):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnfitJobError, match=reason):
        hangsim.inject(command, fast_forward=True, **options)


def test_nodes_among_the_scripts_own_options_are_not_the_launchers(tmp_path):
    (launcher := tmp_path / "torchrun").symlink_to("/bin/true")

    run = hangsim.inject([launcher, "--nnodes=1", "train.py", "--nnodes=2"], fast_forward=True)

    assert run.status == "completed"


def test_recording_keeps_the_length_of_what_was_skipped(tmp_path):
    script = "import time, torch.distributed as d; d.init_process_group('gloo'); time.sleep(1200)"
    one_rank = ["RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0"]
    command = ["env", *one_rank, sys.executable, "-c", f"{script}; d.barrier()"]

    (tmp_path / "job.yaml").write_text(hangsim.record(command, fast_forward=True).text)

    takes = [
        step.takes for step in hangsim.load(tmp_path / "job.yaml").program if step.op == "work"
    ]
    assert pytest.approx(1200, rel=0.01) in takes


def test_host_without_the_library_refuses_the_option_and_runs_without_it(no_library):
    with pytest.raises(hangsim.UnsupportedError, match="Install a C compiler"):
        hangsim.inject(NOTHING, fast_forward=True)
    assert hangsim.inject(NOTHING).status == "completed"


def test_doctor_says_that_the_library_is_missing(no_library, capsys):
    doctor(as_json=True)

    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["abilities"]}
    assert rows["--fast-forward"]["available"] == "no"
    assert "C compiler" in rows["--fast-forward"]["detail"]


def test_library_that_does_not_load_is_found_out_by_the_probe(no_library):
    library.PATH.write_bytes(b"built for another machine")

    assert host.fast_forward().obstacle == "its library cannot be loaded"


def test_clone_whose_source_has_changed_is_told_to_build_again(no_library):
    library.PATH.touch()
    os.utime(library.PATH, (0, 0))
    library.SOURCE.touch()

    assert "make library" in host.fast_forward().obstacle


def test_library_loads_from_a_folder_with_a_space_in_its_name(no_library, monkeypatch, tmp_path):
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.setattr(library, "PATH", folder / library.PATH.name)
    library.PATH.write_bytes(BUILT.read_bytes())

    assert host.fast_forward()


def test_command_line_exits_2_for_real_nccl():
    words = ["inject", "--fast-forward", "--backend", "nccl", "--", *NOTHING]
    done = subprocess.run([sys.executable, "-m", "hangsim", *words], capture_output=True, text=True)

    assert done.returncode == 2
    assert "--fake-gpus" in done.stderr
