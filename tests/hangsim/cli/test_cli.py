"""The commands that need no torch, through `main`."""

import json
import subprocess
import sys

import pytest

from hangsim import library, load, simulate
from hangsim.cli import main
from hangsim.experiments.advice import advise


@pytest.fixture
def hangsim(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hangsim", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return call


def test_simulate_tells_verdict_error_chain_timeout_and_fates(hangsim):
    result = hangsim("simulate", "rank0-slow-load")
    assert result.returncode == 0
    for words in (
        "FAILED, store_timeout at 10m, culprit rank 0",
        "but store->get('0') got error: Socket Timeout",
        "ranks 1-15 waited in broadcast for rank 0's NCCL id",
        "torch 2.2's default for NCCL",
        "rank 0 terminated in load_model",
    ):
        assert words in result.stdout


def test_advice_tells_cures_from_folklore():
    scenario = load("rank0-slow-load")
    assert {each.change: each.helps for each in advise(scenario, simulate(scenario))} == {
        "--set timeouts.process_group=2h": True,
        "--set load_model.takes=5m": True,
        "--set stack.env.NCCL_ASYNC_ERROR_HANDLING=1": False,
    }


def test_endless_hang_says_why_no_timer_covers_it(hangsim):
    said = " ".join(hangsim("simulate", "first-forward-hang").stdout.split())
    assert "HUNG for ever" in said
    assert "no timer covers it, as NCCL waits without limit while it builds a communicator" in said


@pytest.mark.parametrize("name", library())
def test_every_library_scenario_fits_a_screen(hangsim, name):
    result = hangsim("simulate", name)
    assert result.returncode == 0
    assert len(result.stdout.splitlines()) <= 30


def test_set_drops_the_files_expectation_and_says_so(hangsim):
    result = hangsim("simulate", "rank0-slow-load", "--set", "load_model.takes=5m", "--json")
    run = json.loads(result.stdout)
    assert (result.returncode, run["status"]) == (0, "completed")
    assert "expect is not checked" in run["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--expect", "status=completed"], 1, "expected status completed, got failed"),
        (["--fault", "kill ranks=1 at=step nth=9"], 1, "never fired"),
        (["--fault", "kill ranks=99"], 2, "rank 99 is out of range"),
        (["--set", "timeouts"], 2, "write it as KEY=VALUE"),
        (["--expect", "culprits=me"], 2, "is not a set of ranks"),
        (["--html", "/proc/nowhere/page.html"], 2, "cannot be written"),
    ],
)
def test_exit_status(hangsim, arguments, status, words):
    result = hangsim("simulate", "rank0-slow-load", *arguments)
    assert result.returncode == status
    assert words in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("simulate mine.yaml --html ./mine.yaml", "already uses this file"),
        ("review mine.yaml --html mine.yaml", "already uses this file"),
        ("run mine.yaml --html page --trace page", "already uses this file"),
        ("inject --trace mine.yaml/trace.json -- touch ran", "cannot be written"),
        ("inject --html . -- touch ran", "this is a folder"),
        ("record -o mine.yaml -- touch ran", "add --force"),
    ],
)
def test_bad_target_is_refused_before_anything_runs_or_is_lost(hangsim, tmp_path, arguments, words):
    text = hangsim("show", "rank0-slow-load").stdout
    (tmp_path / "mine.yaml").write_text(text)
    result = hangsim(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.yaml": text}


def test_logs_are_a_file_a_rank(hangsim, tmp_path):
    hangsim("simulate", "broadcast-watchdog-timeout", "--logs", "out")
    assert "SeqNum=880" in (tmp_path / "out" / "rank7.log").read_text()
    assert "SeqNum" not in (tmp_path / "out" / "rank0.log").read_text()
    assert "exits with return code = -6" in (tmp_path / "out" / "launcher.log").read_text()


def test_names_do_not_act_as_markup_or_escape_codes(hangsim):
    said = hangsim(
        "simulate", "rank0-slow-load", "--set", 'load_model.name="[red]x[/] \\e[2J"'
    ).stdout
    assert "[red]x[/]" in said
    assert "\x1b" not in said


def test_shown_scenario_is_the_librarys(hangsim, tmp_path):
    (tmp_path / "copy.yaml").write_text(hangsim("show", "slow-link").stdout)
    assert load("copy.yaml") == load("slow-link")
    assert [row["name"] for row in json.loads(hangsim("list", "--json").stdout)] == library()
    assert "program" in json.loads(hangsim("schema").stdout)["properties"]


def test_review_check_fails_only_on_a_timeout_that_is_too_short(hangsim):
    assert hangsim("review", "rank0-slow-load").returncode == 0
    assert hangsim("review", "rank0-slow-load", "--check").returncode == 1
    longer = ("--set", "timeouts.process_group=1h")
    assert hangsim("review", "rank0-slow-load", "--check", *longer).returncode == 0


def test_simulate_never_imports_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hangsim", "simulate", "rank0-slow-load"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "simpy" in modules
    assert not modules & {"torch", "networkx", "jinja2"}
