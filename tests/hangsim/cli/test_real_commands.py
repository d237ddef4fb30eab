"""run, crosscheck, inject and doctor, as a user calls them."""

import json
import shlex
import subprocess
import sys

import pytest

from hangsim.cli.commands.doctor import doctor
from hangsim.faultinject import host

ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
NO_LAUNCHER = ["--set", "stack.launcher=none", "--set", "load_model.takes=20m"]


@pytest.fixture
def hangsim(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def call(*words):
        command = [sys.executable, "-m", "hangsim", *words]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return call


def test_founding_incident_happens_on_a_cpu_in_its_own_words(hangsim, tmp_path):
    done = hangsim("run", "rank0-slow-load", "--json", "--logs", "logs")

    run = json.loads(done.stdout)
    assert (done.returncode, run["mode"], run["culprits"]) == (0, "nccl-emulated", [0])
    raised = [
        line for log in tmp_path.glob("logs/rank*.log") for line in log.read_text().splitlines()
    ]
    assert any(
        "torch.distributed.DistBackendError: " in line
        and "store->get('0') got error: Socket Timeout" in line
        for line in raised
    )


def test_crosscheck_on_gloo_agrees_and_says_that_gloo_has_other_words(hangsim):
    done = hangsim("crosscheck", "rank0-slow-load", "--backend", "gloo", *NO_LAUNCHER)

    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("AGREE", "gloo", "differently", "store_timeout", "Timed out waiting 3000ms"):
        assert words in done.stdout


def test_job_that_hangs_under_inject_fails_unless_that_was_expected(hangsim, monkeypatch):
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    job = ["--deadline", "1s", "--", sys.executable, "-c", "import time; time.sleep(600)"]

    unexpected = hangsim("inject", *job)
    expected = hangsim("inject", "--expect", "status=hung", *job)

    assert (unexpected.returncode, expected.returncode) == (1, 0)
    assert "--expect status=hung" in unexpected.stderr


def test_failed_job_that_exits_0_ends_with_the_expectation_to_add(hangsim, monkeypatch):
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    job = ["--", sys.executable, "-c", "1 / 0"]

    done = hangsim("inject", *job)
    *_, option, value = done.stdout.rstrip(".\n").split()

    assert (done.returncode, option) == (0, "--expect")
    assert hangsim("inject", option, value, *job).returncode == 1


def test_json_is_alone_on_standard_output_and_an_unfired_fault_fails(hangsim):
    done = hangsim("inject", "--json", "--fault", "kill", "--", sys.executable, "-c", "print('hi')")

    assert json.loads(done.stdout)["faults"][0]["fired_at_s"] is None
    assert (done.returncode, "hi" in done.stderr, "never fired" in done.stderr) == (1, True, True)


@pytest.mark.parametrize(
    "words",
    [
        "inject --expect status=completed -- true",
        "inject --expect culprits=none -- python -I -c pass",
        "inject --expect status=failed -- false",
        "inject --expect status=hung --deadline 200ms -- sleep 600",
        "inject --fault 'shm_quota size=1MiB' -- true",
        "record -o job.yaml -- true",
    ],
)
def test_no_check_holds_for_a_command_without_ranks(hangsim, words):
    done = hangsim(*shlex.split(words))

    assert done.returncode == 1
    assert "no rank was seen" in done.stderr


def test_job_that_was_seen_in_part_is_not_known_to_have_completed(hangsim, monkeypatch):
    for name, value in (ONE_RANK | {"WORLD_SIZE": "3"}).items():
        monkeypatch.setenv(name, value)

    done = hangsim("inject", "--json", "--expect", "status=completed", "python", "-c", "pass")

    assert (done.returncode, json.loads(done.stdout)["unseen"]) == (1, [1, 2])
    assert "nothing was seen of ranks 1-2" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "way_out"),
    [
        (["run", "rank0-slow-load", "--backend", "nccl"], 3, "nccl-emulated"),
        (["run", "rank0-slow-load", "--backend", "mpi"], 2, "Use one of: gloo"),
        (["run", "rank0-slow-load", "--ranks", "1"], 2, "Give --ranks 2"),
        (["run", "rank0-slow-load", "--time-scale", "0"], 2, "above 0"),
        (["run", "rank0-slow-load", "--logs", "/dev/null/logs"], 2, "can be written"),
        (["run", "rank0-slow-load", "--set", "stack.env.TORCH_LOGS=bad"], 2, "job's variables"),
        (["inject", "--fault", "watchdog_stall", "true"], 2, "nccl-emulated"),
        (["inject", "--fault", "kernel_hang", "true"], 3, "nccl-emulated"),
        (["inject", "--fault", "partition", "--run-dir", "shared", "true"], 2, "freeze"),
        (["inject", "--fault", "kill"], 2, "needs a command"),
        (["inject", "--", "no-such-launcher"], 2, "no such command"),
    ],
)
def test_what_cannot_be_done_is_refused_with_a_way_out(hangsim, words, status, way_out):
    done = hangsim(*words)

    assert (done.returncode, done.stdout) == (status, "")
    assert way_out in done.stderr
    assert "Traceback" not in done.stderr


def test_scenarios_variable_that_stops_torchrun_is_bad_input(hangsim):
    done = hangsim("run", "rank0-slow-load", "--set", "stack.env.PET_TEE=x")

    assert done.returncode == 2
    assert "Check the variables in stack.env" in done.stderr


def test_doctor_allows_an_untested_torch_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(host, "torch_version", lambda: "2.4.1")

    doctor(as_json=True)

    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)["abilities"]}
    assert (found["gloo"]["available"], found["nccl-emulated"]["available"]) == ("yes", "no")
    assert "tested on torch 2.8 and later, and this is 2.4.1" in found["gloo"]["detail"]


def test_doctor_says_what_a_host_without_namespaces_can_do(hangsim, monkeypatch):
    monkeypatch.setenv(host.NO_NAMESPACES_VARIABLE, "1")

    found = json.loads(hangsim("doctor", "--json").stdout)["abilities"]

    available = {each["name"]: each["available"] for each in found}
    assert [available[name] for name in ("gloo", "nccl", "shm_quota")] == ["yes", "no", "fallback"]
    assert available["partition, slow_link"] == "no"
