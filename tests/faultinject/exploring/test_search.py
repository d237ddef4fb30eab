import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import hangsim
from hangsim.faultinject.exploring.search import SearchInterrupted
from hangsim.reports import pages

JOB = Path(__file__).with_name("forking.py")
COMMAND = [sys.executable, str(JOB), "{dir}"]
SAME = "{dir}/result.json"
HANGSIM = [sys.executable, "-m", "hangsim"]
RUN_ALL = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def source_at(where):
    return JOB.read_text().splitlines()[int(where.split(":")[1].split()[0]) - 1]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """One search of a job that writes its state in place, from the command line."""
    folder = tmp_path_factory.mktemp("searched")
    (folder / "tmp").mkdir()
    options = ["--faults", "torn_write,disk_full", "--rerun", "--same", SAME, "--json"]
    outputs = ["-o", "tests/test_found.py", "--html", "page.html", "--logs", "logs"]
    done = subprocess.run(
        [*HANGSIM, "explore", *options, *outputs, "--", *COMMAND],
        cwd=folder,
        env=os.environ | {"FLAW": "in-place"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    return folder, hangsim.Exploration.from_json(done.stdout), done.stderr


def test_trials_with_one_cause_make_one_confirmed_finding(searched):
    folder, exploration, said = searched
    (finding,) = exploration.findings
    assert (finding.kind, finding.stock, finding.confirmed) == ("failed_recovery", False, True)
    # Both faults, at the first, a later and the last write of the state.
    assert (finding.trials, exploration.untried) == (6, 0)
    assert 'open(draft, "w")' in source_at(finding.where)
    assert "read {dir}/state.json" in finding.explanation
    assert "JSONDecodeError" in (folder / finding.logs / "launcher.log").read_text()
    assert "many times" in said
    assert f"Found failed_recovery at {finding.where}" in said


def test_finding_has_a_command_that_repeats_it(searched):
    (finding,) = searched[1].findings
    env = os.environ | RUN_ALL | {"FLAW": "in-place"}
    done = subprocess.run(shlex.split(finding.command), env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"FAILED: failed_recovery at {finding.where}" in done.stderr


@pytest.mark.parametrize(("flaw", "outcome"), [("in-place", "failed"), ("", "passed")])
def test_written_test_fails_until_the_job_is_mended(searched, pytester, monkeypatch, flaw, outcome):
    monkeypatch.setenv("FLAW", flaw)
    pytester.runpytest(searched[0] / "tests" / "test_found.py").assert_outcomes(**{outcome: 1})


def test_page_draws_places_against_faults_and_keeps_text_as_text(searched):
    folder, exploration, _ = searched
    page = (folder / "page.html").read_text()
    assert "<th>disk_full</th><th>torn_write</th>" in page
    assert "did not recover" in page
    assert "<script>" not in pages.exploration_page(
        exploration.model_copy(update={"job": "<script>", "notes": ["<script>"]})
    )


def test_sound_job_has_no_finding_and_shards_share_its_trials():
    options = {"faults": "torn_write", "rerun": True, "same": SAME, "seed": 3}
    first, second = (hangsim.explore(COMMAND, shard=(at, 2), **options) for at in (1, 2))
    assert first.findings == second.findings == []
    points = first.points + second.points
    assert {each.outcome for each in points} == {"recovered"}
    # Of the state, the first, a later and the last; and the result.
    assert sorted(each.fault for each in points) == [
        f"torn_write ranks=0 at=file{nth}" for nth in ("", " nth=5", " nth=7", " nth=9")
    ]


def test_interrupt_gives_the_report_so_far():
    def interrupt(news):
        if news.done:
            raise KeyboardInterrupt

    with pytest.raises(SearchInterrupted) as interrupted:
        hangsim.explore(COMMAND, rerun=True, progress=interrupt)
    found = interrupted.value.exploration
    assert (found.trials, found.points[0].outcome) == (1, "recovered")
    assert found.untried > 20


def test_files_that_one_run_leaves_for_the_next_are_warned_of_and_kept(tmp_path):
    found = hangsim.explore([sys.executable, JOB, tmp_path], budget="1s")
    assert f"wrote {tmp_path / 'state.json'} outside {{dir}}" in found.notes[0]
    assert json.loads((tmp_path / "result.json").read_text()) == {"step": 4, "total": 20.0}


def test_checkpoint_that_is_moved_in_from_the_temporary_folder_is_warned_of(searched, monkeypatch):
    monkeypatch.setenv("FLAW", "by-way-of-tmp")
    found = hangsim.explore(COMMAND, budget="1s")
    assert "writes {dir}/result.json in the temporary folder" in found.notes[0]
    assert not any("temporary folder" in note for note in searched[1].notes)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda it: it.name)
def test_stopped_search_leaves_nothing_and_takes_nothing(number):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (mine := Path(name, "hangsim-mine")).mkdir()
        search = subprocess.Popen(
            [*HANGSIM, "explore", "--rerun", "--json", "--", *COMMAND],
            env=os.environ | {"TMPDIR": name},
            stdout=subprocess.PIPE,
            # A shell starts its background jobs, and so perhaps this suite, with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while not list(Path(name).glob("*/00004/survey/*")):
            assert search.poll() is None
            time.sleep(0.01)
        family = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(number)
        printed = search.communicate()[0]
        while any(map(is_alive, family)):
            time.sleep(0.01)
        assert list(Path(name).iterdir()) == [mine]
    if number == signal.SIGINT:
        assert search.returncode == 130
        assert json.loads(printed)["untried"] > 0


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("flaw", "fault", "kind", "source"),
    [
        ("side-group", "hang ranks=1 at=all_reduce nth=2", "silent_hang", "new_group("),
        ("suppress", "disk_full ranks=0 at=file nth=9", "false_success", "suppress("),
        ("thread", "error at=all_reduce", "silent_hang", "threading.Thread("),
    ],
)
def test_finding_names_the_line_to_change(faultinject, flaw, fault, kind, source):
    with pytest.raises(AssertionError, match=f"^{kind} at") as failure:
        faultinject.withstand(COMMAND, fault, same=SAME, env={"FLAW": flaw})
    assert source in source_at(str(failure.value))


def test_job_that_cannot_restart_and_fails_promptly_is_no_finding(faultinject):
    run = faultinject.withstand(COMMAND, "kill ranks=1 at=all_reduce nth=2", stock=True)
    run.expect(status="failed")


def test_remedy_for_a_stock_hang_works(faultinject):
    with pytest.raises(AssertionError, match=r"(?s)\(stock\).*dump_traceback_later\(1800"):
        faultinject.withstand(COMMAND, "hang ranks=1 at=destroy", stock=True)
    run = faultinject.withstand(COMMAND, "hang ranks=1 at=destroy", stock=True, env={"WATCHDOG": 1})
    run.expect(status="failed", ended_within="31m")


def test_check_decides_the_result(faultinject):
    check = "test $(ls {dir} | grep -c store) -le 0"
    with pytest.raises(AssertionError, match=r"(?s)wrong_result.*the check exited with 1"):
        faultinject.withstand(COMMAND, "kill ranks=1 at=all_reduce nth=2", rerun=True, check=check)


def test_fault_that_a_mended_job_never_meets_is_a_warning(faultinject):
    with pytest.warns(UserWarning, match="never fired"):
        faultinject.withstand(COMMAND, "kill at=barrier")


@pytest.mark.parametrize(
    ("flaw", "words"),
    [("broken", "no such data set"), ("clock", "Two healthy runs end differently")],
)
def test_job_that_is_not_healthy_is_refused(monkeypatch, flaw, words):
    monkeypatch.setenv("FLAW", flaw)
    with pytest.raises(hangsim.ScenarioError, match=words):
        hangsim.explore(COMMAND, same=SAME)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"same": "model.pt"}, "is not in {dir}"),
        ({"faults": "hnag"}, "hang"),
        ({"faults": "kill ranks=1"}, "the search chooses the ranks"),
        ({"faults": " , "}, "the list is empty"),
        ({"shard": "5/4"}, "The second of four is 2/4"),
        ({"jobs": 0}, "jobs: 0"),
        ({"budget": "soon"}, "budget:"),
        ({"patience": "900h"}, "patience:"),
        ({"check": "grep 'x"}, "check:"),
    ],
)
def test_bad_option_is_refused_before_the_job_runs(tmp_path, options, words):
    with pytest.raises(hangsim.ScenarioError, match=words):
        hangsim.explore(["touch", tmp_path / "ran", "{dir}/ran"], **options)
    assert not (tmp_path / "ran").exists()
