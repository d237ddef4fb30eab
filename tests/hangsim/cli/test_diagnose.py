"""`hangsim diagnose`: what it prints, and the scenarios that it writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hangsim
from hangsim.cli import main
from hangsim.experiments.reproduction import reproduce

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "tests" / "diagnosis" / "samples"
MEASURED = ROOT / "tests" / "conformance" / "measured"
TIMEOUT = SAMPLES / "logs" / "timeout-inside-progress-bar.log"
FAILING = [name for name in hangsim.library() if hangsim.load(name).expect.symptom != "none"]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["hangsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return command


@pytest.mark.parametrize("name", FAILING)
def test_library_scenario_survives_the_round_trip(name, command):
    first = json.loads(command("simulate", name, "--logs", "logs", "--json")[1])
    status, out, _ = command("diagnose", "logs", "-o", "again.yaml", "--json")
    diagnosis = json.loads(out)
    assert (status, diagnosis["symptom"]) == (0, first["symptom"])
    assert set(diagnosis["culprits"]) <= set(first["culprits"])
    status, out, _ = command("simulate", "again.yaml", "--json")
    assert (status, json.loads(out)["symptom"]) == (0, first["symptom"])
    assert "does not give" not in Path("again.yaml").read_text().partition("Simulating it")[2]


@pytest.mark.parametrize(
    "path",
    [
        *sorted(SAMPLES.glob("logs/*.log")),
        SAMPLES / "flight-recorder",
        *sorted(MEASURED.glob("*/*/logs")),
    ],
    ids=lambda path: "/".join(path.parts[-3:]),
)
def test_every_real_failure_can_be_repeated(path):
    assert reproduce(hangsim.diagnose(path), "again").different == []


def test_scenario_gives_the_logs_timeout_op_and_sequence_number(command):
    command("diagnose", TIMEOUT, "-o", "again.yaml")
    run = hangsim.simulate(hangsim.load("again.yaml"))
    assert re.search(r"SeqNum=2, OpType=ALLREDUCE, .*Timeout\(ms\)=1800000\)", run.message)
    assert (run.world_size, run.culprits) == (2, [0])
    assert "# Assumed:" in Path("again.yaml").read_text()


def test_json_has_these_fields(command):
    diagnosis = json.loads(command("diagnose", TIMEOUT, "--json")[1])
    assert " ".join(diagnosis) == (
        "version symptom culprits confidence cause explanation timeout_s op seq world_size "
        "backend launcher hosts evidence echoes next_steps notes"
    )
    assert list(diagnosis["evidence"][0]) == ["file", "line", "rank", "text", "shows"]


def test_file_is_replaced_only_when_asked(command):
    Path("mine.yaml").write_text("mine")
    status, _, error = command("diagnose", TIMEOUT, "-o", "mine.yaml")
    assert (status, Path("mine.yaml").read_text()) == (2, "mine")
    assert "--force" in error
    assert command("diagnose", TIMEOUT, "-o", "mine.yaml", "--force")[0] == 0
    assert hangsim.load("mine.yaml").name == "mine"


def test_empty_file_is_not_replaced_unasked_either(command):
    Path("mine.yaml").touch()
    assert command("diagnose", TIMEOUT, "-o", "mine.yaml")[0] == 2
    assert Path("mine.yaml").read_text() == ""


def test_log_is_never_replaced(command):
    Path("job.out").write_bytes(TIMEOUT.read_bytes())
    assert command("diagnose", "job.out", "-o", "./job.out", "--force")[0] == 2
    assert Path("job.out").read_bytes() == TIMEOUT.read_bytes()


def test_log_without_a_failure_says_so_and_gives_no_scenario(command):
    Path("job.out").write_text("step 1 loss 2.5\ndone\n")
    status, out, _ = command("diagnose", "job.out")
    assert (status, out.splitlines()[0]) == (0, "no failure")
    status, _, error = command("diagnose", "job.out", "-o", "again.yaml")
    assert (status, Path("again.yaml").exists()) == (1, False)
    assert "no failure to repeat" in error


def test_log_text_is_neither_markup_nor_escape_codes(command):
    text = "CUDA out of memory [bold red]x[/bold red] [/oops] :smile:"
    Path("job.out").write_text(
        f"[rank1]: {text} \x1b]0;title\x07\x1b[2J\x1bc\x9b \\u001b[2J", "utf-8"
    )
    for arguments in ((), ("--json",)):
        status, out, _ = command("diagnose", "job.out", *arguments)
        assert (status, text in out) == (0, True)
        assert not re.search("[\x1b\x07\x9b]", out)


def test_piped_log_is_read_without_torch():
    script = "import sys; sys.modules['torch'] = None; from hangsim.cli import main; main()"
    command = [sys.executable, "-c", script, "diagnose"]
    done = subprocess.run(command, input=TIMEOUT.read_bytes(), capture_output=True, check=True)
    assert done.stdout.startswith(b"collective_timeout, culprit rank 0")
    assert b"<stdin>:1" in done.stdout


def test_example_in_the_manual_prints_what_it_shows(command):
    page = (ROOT / "docs" / "diagnose.md").read_text(encoding="utf-8")
    command("simulate", "rank0-evaluates", "--logs", "logs")
    out = command("diagnose", "logs", "-o", "repeat.yaml")[1]
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].split() == out.split()
