"""However a job ends, nothing of it is left."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "lingering.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
FREEZE = ["--fault", "freeze ranks=1 at=all_reduce"]


def eventually(condition):
    patience = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < patience
        time.sleep(0.05)
    return result


def heed_ctrl_c():
    """A shell starts its background jobs, and so perhaps this suite, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def messes(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def state(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return None


def leftovers(folder):
    found = []
    for mess in messes(folder):
        found += [pid for pid in mess["pids"] if state(pid) not in (None, psutil.STATUS_ZOMBIE)]
        found += [path for path in mess["files"] if Path(path).exists()]
        with socket.socket() as probe:
            found += [mess["port"]] * (probe.connect_ex(("127.0.0.1", mess["port"])) == 0)
    return found


@pytest.fixture
def inject(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    started = []

    def start(*options):
        job = [sys.executable, *TORCHRUN, "--nproc-per-node=2", SCRIPT, tmp_path]
        command = [sys.executable, "-m", "hangsim", "inject", "--json", *options, "--", *job]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, preexec_fn=heed_ctrl_c)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def until_frozen(hangsim):
    eventually(
        lambda: any(
            state(each.pid) == psutil.STATUS_STOPPED
            for each in psutil.Process(hangsim.pid).children(recursive=True)
        )
    )


def test_nothing_is_left_after_a_pass(inject, tmp_path):
    hangsim = inject()

    assert json.loads(hangsim.communicate(timeout=300)[0])["status"] == "completed"
    assert len(messes(tmp_path)) == 2
    assert leftovers(tmp_path) == []


def test_nothing_is_left_after_a_deadline(faultinject, tmp_path):
    def job():
        import runpy

        sys.argv[1:] = [str(tmp_path)]
        runpy.run_path(str(SCRIPT))

    run = faultinject.run(job, faults=["freeze ranks=1 at=all_reduce"], deadline="5s")

    run.expect(status="hung", culprits=[1])
    # The ranks' parent is the keeper here, which exits a moment after it has reported.
    eventually(lambda: leftovers(tmp_path) == [])


def test_file_that_the_job_named_in_shm_is_the_users(faultinject):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="dataset-") as reserved:
        cache = Path(reserved.name)

    def job():
        import numpy

        mapped = numpy.memmap(cache, mode="w+", shape=8)
        time.sleep(600)
        return mapped

    try:
        faultinject.run(job, ranks=1, deadline="2s").expect(status="hung")
        assert cache.exists()
    finally:
        cache.unlink(missing_ok=True)


def test_ctrl_c_reports_on_the_job_and_leaves_nothing(inject, tmp_path):
    until_frozen(hangsim := inject(*FREEZE))

    hangsim.send_signal(signal.SIGINT)

    run = json.loads(hangsim.communicate(timeout=300)[0])
    assert (hangsim.returncode, run["status"], run["culprits"]) == (130, "hung", [1])
    assert leftovers(tmp_path) == []


def test_nothing_is_left_after_hangsim_itself_is_killed(inject, tmp_path):
    until_frozen(hangsim := inject(*FREEZE))
    everyone = psutil.Process(hangsim.pid).children(recursive=True)
    assert leftovers(tmp_path)

    hangsim.kill()

    eventually(lambda: all(state(each.pid) in (None, psutil.STATUS_ZOMBIE) for each in everyone))
    assert leftovers(tmp_path) == []
