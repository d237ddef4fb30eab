"""Unmodified scripts, under the launchers that people use."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import hangsim
from hangsim.faultinject.supervisor.launchers import reserved_port
from hangsim.faults import Error, Hang, Kill

SCRIPTS = Path(__file__).parents[1] / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
STANDALONE = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def after_gloos_greeting(output):
    """In some releases each rank prints one as it connects, in no fixed order."""
    return output[output.index("weights ") :] if output.startswith("[Gloo]") else output


def test_weights_are_bit_identical_with_and_without_hangsim(faultinject, capsys):
    command = [*STANDALONE, SCRIPTS / "train.py"]
    alone = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)

    run = faultinject.run(command, env=LOOPBACK, deadline="5m")

    run.expect(status="completed", symptom=None, culprits=[])
    assert after_gloos_greeting(alone.stdout).startswith("weights ")
    assert after_gloos_greeting(capsys.readouterr().out) == after_gloos_greeting(alone.stdout)


def test_fault_strikes_in_a_job_of_two_torchrun_agents(tmp_path):
    def node(number):
        place = [f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return hangsim.inject(
            [*TORCHRUN, "--nnodes=2", *place, SCRIPTS / "reducing.py"],
            faults=[Kill(ranks=1, at="all_reduce", nth=2)],
            run_dir=tmp_path,
            logs=tmp_path / "logs",
            env=LOOPBACK,
            deadline="5m",
        )

    with reserved_port() as port, ThreadPoolExecutor() as pool:
        runs = list(pool.map(node, range(2)))

    for run in runs:
        run.expect(status="failed", symptom="peer_lost", culprits=[1])
        assert [run.rank(rank).fate for rank in (0, 1)] == ["raised", "killed"]
    logs = {path.name for path in tmp_path.glob("logs/*.log")}
    assert logs == {"rank0.log", "rank1.log", "launcher.log"}


def test_run_dir_that_is_used_again_does_not_remember_its_faults(tmp_path):
    def job():
        import torch.distributed as dist

        dist.init_process_group("gloo")

    for _ in range(2):
        run = hangsim.inject(job, ranks=1, faults=[Kill()], run_dir=tmp_path, preload=["pytest"])
        assert (run.rank(0).fate, run.restarts) == ("killed", 0)


def test_run_dir_keeps_the_users_files_of_any_name(tmp_path):
    (tmp_path / "run-1").mkdir()
    mine = [tmp_path / name for name in ("lock", "running", "run-2", "run-1/origin")]
    for path in mine:
        path.write_text("mine")

    hangsim.inject(["true"], run_dir=tmp_path)

    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert (os.listdir(tmp_path / "run-1"), (tmp_path / "run-3").is_dir()) == (["origin"], True)


def test_simulated_logs_are_gone_before_a_real_job_starts(tmp_path):
    hangsim.simulate("rank0-slow-load", logs=tmp_path)

    hangsim.inject(["sh", "-c", f"ls {tmp_path} >&2; echo end >&2"], logs=tmp_path)

    assert {log.name: log.read_text() for log in tmp_path.glob("*.log")} == {
        "launcher.log": "end\n"
    }


def test_log_that_the_job_itself_writes_there_is_kept(tmp_path):
    run = hangsim.inject(["sh", "-c", f"echo mine > {tmp_path}/launcher.log"], logs=tmp_path)

    assert (tmp_path / "launcher.log").read_text() == "mine\n"
    assert any("launcher.log is not hangsim's log" in note for note in run.notes)


def test_ranks_of_mp_spawn_are_found_without_a_rank_variable(faultinject, tmp_path):
    run = faultinject.run(
        [sys.executable, SCRIPTS / "spawning.py", tmp_path / "store"],
        faults=[Hang(ranks=1, at="all_reduce", nth=2)],
        cap_timeouts="2s",
        env=LOOPBACK,
        deadline="5m",
    )

    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert [run.rank(rank).fate for rank in (0, 1)] == ["raised", "terminated"]
    assert run.rank(1).where == "all_reduce at spawning.py:12"


def test_fault_strikes_under_accelerate_launch(faultinject):
    pytest.importorskip("accelerate")
    with reserved_port() as port:
        options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
        run = faultinject.run(
            ["accelerate", "launch", *options, SCRIPTS / "reducing.py"],
            faults=[Kill(ranks=0, at="all_reduce", nth=3)],
            env=LOOPBACK,
            deadline="5m",
        )

    run.expect(status="failed", symptom="killed", culprits=[0])
    assert run.world_size == 2


def test_ranks_that_a_shell_starts_are_followed(faultinject):
    with reserved_port() as port:
        run = faultinject.run(
            [
                "sh",
                "-c",
                'RANK=0 "$@" & RANK=1 "$@"; wait',
                "-",
                sys.executable,
                SCRIPTS / "reducing.py",
            ],
            faults=[Kill(ranks=1, at="all_reduce", nth=2)],
            env={**LOOPBACK, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
            deadline="5m",
        )

    run.expect(status="failed", symptom="peer_lost", culprits=[1])
    assert [run.rank(rank).fate for rank in (0, 1)] == ["raised", "killed"]


def test_function_of_the_script_itself_is_struck_and_sitecustomize_runs(
    faultinject, tmp_path, capsys
):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")

    run = faultinject.run(
        [sys.executable, SCRIPTS / "reducing.py"],
        ranks=1,
        faults=[Error(at="reducing:load")],
        env={"PYTHONPATH": tmp_path},
        deadline="5m",
    )

    assert run.rank(0).where == "reducing:load at reducing.py:11"
    assert capsys.readouterr().out == "customised\n"


def test_restart_that_stock_torch_fumbles_is_recognised_with_its_remedy(faultinject):
    def job():
        import time

        import torch.distributed as dist

        # The last rank comes late to the restart, so its peer finds the address that it had before.
        time.sleep(3 * int(os.environ["RANK"]) * int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        dist.init_process_group("gloo", timeout=timedelta(seconds=8))
        dist.barrier()

    run = faultinject.run(
        job,
        faults=[Kill(ranks=1, at="barrier")],
        launcher="torchrun",
        max_restarts=1,
        env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 0},
        deadline="5m",
    )

    assert (run.restarts, run.attempts[0].culprits) == (1, [1])
    has_remedy = any("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in note for note in run.notes)
    # Which end of a pair connects is gloo's choice, and one choice survives the old address.
    assert has_remedy == (run.status != "completed")


def test_exception_in_a_plain_multiprocessing_child_is_traced_to_its_line(faultinject, tmp_path):
    (tmp_path / "forking.py").write_text(
        "import multiprocessing, torch.distributed as dist\n"
        "def work():\n"
        "    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "    raise ValueError('bad batch')\n"
        "multiprocessing.get_context('fork').Process(target=work).start()\n"
    )

    run = faultinject.run([sys.executable, tmp_path / "forking.py"], env=LOOPBACK, deadline="5m")

    run.expect(status="failed", symptom="user_error", culprits=[0])
    assert (run.rank(0).fate, run.rank(0).where) == ("raised", "work at forking.py:4")


def test_run_without_ranks_meets_no_expectation_even_when_read_back():
    run = hangsim.inject(["true"])

    for each in (run, hangsim.Run.from_json(run.to_json())):
        with pytest.raises(AssertionError, match="no rank was seen"):
            each.expect(status="completed")
    assert not run.agrees_with(run)
