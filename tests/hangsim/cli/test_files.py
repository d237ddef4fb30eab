"""No command overwrites or deletes a file that hangsim did not write."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hangsim import diagnose
from hangsim.cli import main

ASCII_ONLY = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PRECIOUS = "REAL JOB LOG\n"


@pytest.fixture
def hangsim(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["hangsim", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(line, ended.value.code, *capsys.readouterr())

    return call


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(hangsim, line, words):
    before = contents()
    done = hangsim(line)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "simulate rank0-evaluates --logs real --html page",
        "run rank0-evaluates --logs real",
        "crosscheck rank0-evaluates --logs real",
        "inject --logs real -- touch ran",
    ],
)
def test_real_jobs_log_is_refused_before_any_work(hangsim, line):
    Path("real").mkdir()
    Path("real/rank0.log").write_text(PRECIOUS)
    assert_refused(hangsim, line, "real/rank0.log as it is now. Name another folder")


def test_diagnosis_is_of_the_latest_run_into_a_folder(hangsim):
    first = hangsim("simulate rank0-slow-load --json --logs logs --trace logs/trace.json")
    Path("logs/run.json").write_text(first.stdout)
    assert hangsim("simulate rank0-evaluates --logs logs").returncode == 0

    found = diagnose("logs")
    assert (found.symptom, found.echoes) == ("collective_timeout", [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("simulate rank0-slow-load --html mine.txt", "--html mine.txt: hangsim has no record"),
        ("simulate rank0-slow-load --trace link", "--trace link: hangsim has no record"),
        ("review rank0-slow-load --html mine.txt", "no record"),
        ("run rank0-slow-load --trace mine.txt", "no record"),
        ("crosscheck rank0-slow-load --html mine.txt", "no record"),
        ("inject --html mine.txt -- touch ran", "no record"),
        ("simulate rank0-slow-load --html out --logs out", "already uses"),
        ("simulate rank0-slow-load --html out --trace out/trace", "already uses"),
        ("simulate rank0-slow-load --html out/rank0.log --logs out", "already uses"),
        ("inject --trace out --run-dir out -- touch ran", "already uses"),
        ("inject --logs out --run-dir out -- touch ran", "outside that one"),
        ("inject --logs out --run-dir out/runs -- touch ran", "outside that one"),
        ("simulate rank0-slow-load --logs mine.txt", "can be written"),
        ("record --force -o train.py -- python train.py", "already uses"),
        ("record --force -o train.py -- python -m train", "already uses"),
        ("record --force -o mine.txt -- python train.py --config=mine.txt", "already uses"),
        ("record --force -o mine.txt -- sh -c true<mine.txt", "already uses"),
        ("record --force -o twin -- python train.py", "already uses"),
        ("diagnose . -o mine.txt --force", "already uses"),
        ("diagnose . -o rank1.log --force", "would be read as one of the logs"),
        ("diagnose mine.txt -o link --force", "already uses"),
        ("diagnose train.py -o twin --force", "already uses"),
    ],
)
def test_output_that_would_cost_a_file_is_refused(hangsim, line, words):
    Path("mine.txt").write_text(PRECIOUS)
    Path("train.py").write_text("open('ran', 'w')")
    os.symlink("mine.txt", "link")
    os.link("train.py", "twin")
    assert_refused(hangsim, line, words)


def test_standard_input_is_an_input_too(tmp_path):
    (log := tmp_path / "job.out").write_text("RuntimeError: Socket Timeout\n")
    with open(log) as stdin:
        command = [sys.executable, "-m", "hangsim", "diagnose", "-o", log, "--force"]
        done = subprocess.run(command, stdin=stdin, capture_output=True)
    assert (done.returncode, log.read_text()) == (2, "RuntimeError: Socket Timeout\n")


def test_scenario_beside_the_logs_is_replaced_by_force(hangsim):
    hangsim("simulate rank0-evaluates --logs logs")
    Path("logs/repeat.yaml").write_text("mine")
    os.link("logs/repeat.yaml", "backup")

    assert hangsim("diagnose logs -o logs/repeat.yaml --force").returncode == 0
    assert "program:" in Path("logs/repeat.yaml").read_text()
    assert Path("backup").read_text() == "mine"


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_picture_is_replaced_until_someone_changes_it(hangsim, flag):
    picture = Path("picture")
    picture.touch()
    for name in ("rank0-slow-load", "rank0-evaluates"):
        assert hangsim(f"simulate {name} {flag} picture").returncode == 0
        assert name in picture.read_text()
    assert hangsim(f"simulate rank0-evaluates {flag} {os.devnull}").returncode == 0

    written = picture.read_text()
    assert flag == "--html" or json.loads(written)["traceEvents"]
    for changed in (written + "my notes", written.replace("rank", "RANK", 1)):
        picture.write_text(changed)
        assert_refused(hangsim, f"simulate rank0-evaluates {flag} picture", "no record")


@pytest.mark.parametrize(
    "words", ["simulate job.yaml --json", "simulate job.yaml", "show job.yaml"]
)
def test_text_beyond_the_locale_is_escaped(tmp_path, words):
    name = "größe-✓-🚀"
    job = f"name: {name}\ncluster: {{nodes: 1, ranks_per_node: 2}}\nprogram: [{{op: init}}]\n"
    (tmp_path / "job.yaml").write_text(job, encoding="utf-8")
    ascii_only = os.environ | ASCII_ONLY

    command = [sys.executable, "-m", "hangsim", *words.split()]
    done = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    assert "--json" not in words or json.loads(done.stdout)["scenario"] == name


@pytest.mark.parametrize("words", ["simulate --json größe.yaml", "inject --json echo größe"])
def test_argument_beyond_the_locale_reaches_json(tmp_path, words):
    job = "cluster: {nodes: 1, ranks_per_node: 2}\nprogram: [{op: init}]\n"
    (tmp_path / "größe.yaml").write_text(job)

    command = [sys.executable, "-m", "hangsim", *words.split()]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ASCII_ONLY, capture_output=True)

    assert "größe" in json.loads(done.stdout)["scenario"]
