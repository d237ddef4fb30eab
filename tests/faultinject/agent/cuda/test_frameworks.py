"""Each framework takes its GPU path, under the launcher that its users would choose."""

import importlib.util
import re
import socket
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return str(holder.getsockname()[1])


def said(capsys):
    found = re.findall(r"^SAY (\d+) ([\d.]+) (.*)$", capsys.readouterr().out, re.MULTILINE)
    return {(int(rank), text): float(at) for rank, at, text in found}


def test_weights_equal_gloos_with_a_late_peer_too(run_job, capsys):
    run_job("parallel", fake_gpus=None, env={"DEVICE": "cpu"}).expect(status="completed")
    on_gloo = said(capsys)
    run_job("parallel").expect(status="completed")
    on_time = said(capsys)
    run_job("parallel", env={"LATE_S": 300}, deadline="2h").expect(status="completed")
    late = said(capsys)
    assert len(on_gloo) == 16
    assert set(on_gloo) == set(on_time) == set(late)
    for kind in ("ddp", "fsdp", "tensor", "pipeline"):
        assert late[1, f"{kind} queued"] - late[0, f"{kind} queued"] > 200, "the host runs ahead"


def test_fsdp_resumes_from_a_distributed_checkpoint(run_job, capsys, tmp_path):
    run_job("sharded_checkpoint", env={"FOLDER": tmp_path}).expect(status="completed")
    assert {text for _, text in said(capsys)} == {"save resumed", "async_save resumed"}


@pytest.mark.framework
@pytest.mark.parametrize(
    ("framework", "launcher"),
    [
        ("accelerate", "-m accelerate.commands.launch --main_process_port {port}"),
        ("deepspeed", "-m deepspeed.launcher.runner --master_port {port}"),
        ("lightning", ""),
    ],
)
def test_framework_finds_the_gpus_and_trains(framework, launcher, faultinject, capsys, tmp_path):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    options = launcher.format(port=free_port()).split()
    command = [sys.executable, *options, str(JOBS / f"with_{framework}.py"), str(tmp_path)]
    run = faultinject.run(command, fake_gpus=2, deadline="10m")
    run.expect(status="completed")
    assert set(re.findall(r"trained on (\w+, [\w:]+\d)", capsys.readouterr().out)) == {
        "nccl, cuda:0",
        "nccl, cuda:1",
    }
