"""A slow name server must not be able to stall a job on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hangsim.faultinject import host
from hangsim.faultinject.agent.system.resolver import needs_no_names

SCRIPT = Path(__file__).parents[2] / "scripts" / "resolving.py"
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(
    ("kind", "launcher", "asked"),
    [
        ("scenario", "none", []),
        ("function", "none", ["weights.test"]),
        ("function", "torchrun", ["weights.test"]),
    ],
)
def test_only_the_users_own_lookups_reach_dns(tmp_path, kind, launcher, asked):
    if obstacle := host.private_network().obstacle or host.private_shm().obstacle:
        pytest.skip(obstacle)
    command = [sys.executable, SCRIPT, kind, launcher]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"status": "completed", "asked": asked}


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({"MASTER_ADDR": "node0"}, {}),
        ({"GLOO_SOCKET_IFNAME": ""}, {}),
        ({"NCCL_SOCKET_IFNAME": "eth0"}, {}),
        ({}, {"init_method": "tcp://node0:29500"}),
        ({}, {"store": object()}),
    ],
)
def test_a_job_that_may_leave_loopback_keeps_dns(monkeypatch, variables, arguments):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    assert needs_no_names({})

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not needs_no_names(arguments)
