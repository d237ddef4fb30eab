"""What a Run says of a script, and that it says it from what happened."""

import contextlib
import ctypes
import inspect
import os
import resource
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faults import Delay, Freeze, Hang, Kill


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_evidence.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def train():
    dist.init_process_group("gloo")
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["gil-free", "gil-held"])
def test_hang_that_no_fault_caused_is_traced_to_its_line(faultinject, library):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()
        while dist.get_rank() == 1:
            library(None).sleep(600)
        dist.all_reduce(torch.ones(1))

    run = faultinject.run(job, ranks=3, deadline="4s")

    run.expect(status="hung", symptom=None, culprits=[1])
    assert run.rank(1).where == f"job at {line_of(job, '.sleep(')}"
    assert run.rank(0).where == f"all_reduce at {line_of(job, 'all_reduce')}"
    assert {str(row.ranks): row.last_collective for row in run.stacks} == {
        "0,2": "all_reduce #2 of ranks 0-2, unfinished",
        "1": "barrier #1 of ranks 0-2, finished",
    }


def test_rank_that_puts_back_every_signal_handler_still_gives_its_stack(faultinject):
    def job():
        dist.init_process_group("gloo")
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            if (handler := signal.getsignal(number)) is not None:
                signal.signal(number, handler)
        time.sleep(7200)

    run = faultinject.run(job, ranks=1, deadline="1h", fast_forward=True)

    run.expect(status="hung")
    assert run.rank(0).where == f"job at {line_of(job, 'sleep')}"


def test_frozen_rank_still_gives_its_stack(faultinject):
    run = faultinject.run(train, faults=[Freeze(ranks=0, at="all_reduce", nth=2)], deadline="3s")

    run.expect(status="hung", culprits=[0])
    assert line_of(train, "all_reduce") in run.rank(0).where
    assert [row.last_collective for row in run.stacks] == [
        "all_reduce #1 of ranks 0-1, finished",
        "all_reduce #2 of ranks 0-1, unfinished",
    ]


def test_rank_that_is_stopped_from_outside_gives_the_line_where_it_stopped(faultinject):
    def job():
        dist.init_process_group("gloo")
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    run = faultinject.run(job, ranks=1, deadline="3s")

    assert run.rank(0).where == f"job at {line_of(job, 'SIGSTOP')}"


def test_harmless_fault_is_not_blamed_for_the_scripts_own_bug(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        try:
            assert dist.get_rank() != 2, "bad batch"
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            time.sleep(1)

    run = faultinject.run(job, ranks=3, faults=[Delay(ranks=0, at="all_reduce", duration=0.1)])

    run.expect(status="failed", symptom="user_error", culprits=[2])


def test_job_that_is_still_working_at_the_deadline_has_no_culprit(faultinject):
    def job():
        dist.init_process_group("gloo")
        while True:
            dist.all_reduce(torch.ones(1))

    faultinject.run(job, deadline="2s").expect(status="hung", symptom=None, culprits=[])


@pytest.mark.parametrize("through_ddp", [False, True])
def test_error_that_the_script_catches_is_recorded_with_its_time(faultinject, through_ddp):
    def job():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        try:
            model(torch.ones(1)).backward() if through_ddp else dist.all_reduce(torch.ones(1))
        except RuntimeError:
            dist.destroy_process_group()
            time.sleep(2)

    late = Delay(ranks=1, at="all_reduce", duration="3s")
    run = faultinject.run(job, faults=[late], cap_timeouts="2s")

    run.expect(status="completed", symptom="collective_timeout", culprits=[1])
    assert (run.errors[0].rank, run.errors[0].caught) == (0, True)
    assert run.errors[0].where == f"all_reduce at {line_of(job, '.backward()')}"
    assert run.errors[0].at_s == run.detected_at_s
    assert 2 <= run.detected_at_s <= run.ended_at_s - 1.5


def test_error_of_a_call_that_nobody_waits_for_is_placed_where_it_was_made(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)

    run = faultinject.run(job, faults=[Kill(ranks=1, at="all_reduce", nth=2)])

    run.expect(symptom="peer_lost", culprits=[1])
    assert [error.where for error in run.errors] == [f"all_reduce at {line_of(job, 'async_op')}"]


def test_error_of_a_call_that_is_waited_for_is_placed_at_the_wait(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            return dist.recv(torch.ones(1), 0)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=1))
        os._exit(0)

    run = faultinject.run(job)

    assert run.errors[0].where == f"all_reduce at {line_of(job, 'work.wait')}"


def test_wait_with_a_timeout_of_its_own_is_a_collective_timeout(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=1))

    faults = [Delay(ranks=1, at="all_reduce", duration="3s"), Kill(ranks=1, at="all_reduce")]
    run = faultinject.run(job, faults=faults)

    run.expect(symptom="collective_timeout", culprits=[1])
    assert (run.timeout.name, run.timeout.value_s) == ("wait", 1)


@pytest.mark.parametrize("method", ["get", "wait", "barrier"])
def test_timeout_of_a_file_store_blames_the_rank_that_did_not_call(faultinject, tmp_path, method):
    if not hasattr(dist.Store, method):
        pytest.skip(f"this torch has no Store.{method}")

    def job():
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        arguments = {"get": ["key"], "wait": [["key"]], "barrier": ["key", 2, timedelta(hours=1)]}
        if dist.get_rank() == 0:
            getattr(store, method)(*arguments[method])

    faultinject.run(job, cap_timeouts="1s").expect(symptom="store_timeout", culprits=[1])


@pytest.mark.parametrize("how", ["exit", "alarm", "raise"])
def test_rank_that_its_own_watchdog_ends_is_a_victim(faultinject, how):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(4)
        elif how == "exit":
            threading.Timer(2, os._exit, [9]).start()
        elif how == "alarm":
            signal.alarm(2)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if how == "raise" and dist.get_rank() != 1:
            time.sleep(2)
            raise TimeoutError("no answer")
        work.wait()

    run = faultinject.run(job, ranks=3)

    run.expect(status="failed", culprits=[1])
    assert "for rank 1 in all_reduce" in run.explanation


def test_survivors_that_init_again_keep_their_numbers(faultinject, tmp_path):
    def job():
        try:
            train()
        except RuntimeError:
            dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]) - 1, world_size=2)
        dist.barrier()
        return dist.get_rank()

    run = faultinject.run(job, ranks=3, faults=[Kill(ranks=0, at="all_reduce", nth=2)])

    run.expect(status="failed", symptom="peer_lost", culprits=[0])
    assert [run.rank(rank).fate for rank in range(3)] == ["killed", "completed", "completed"]
    assert run.results == [None, 0, 1]


def test_rank_that_torchrun_ends_leaves_its_line(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    run = faultinject.run(job, launcher="torchrun")

    assert (run.rank(0).fate, run.rank(0).exit_code) == ("terminated", -15)
    assert run.rank(0).where == f"job at {line_of(job, '600')}"


def test_first_error_is_not_told_in_the_words_of_a_later_one(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            raise ValueError("first")
        time.sleep(3)
        raise ValueError("later")

    run = faultinject.run(job)

    assert (run.reported_by, run.message) == (1, "ValueError: first")


def test_rank_that_crashes_is_said_to_have_died_of_its_signal(faultinject):
    def job():
        dist.init_process_group("gloo")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    run = faultinject.run(job, ranks=1)

    assert run.explanation.startswith("Rank 0 was killed by signal 11 (")


def test_fault_that_never_fired_fails_the_test_and_lists_what_the_rank_did(faultinject):
    with pytest.raises(AssertionError, match="Rank 1 did: init, all_reduce x3, destroy"):
        faultinject.run(train, faults=[Kill(ranks=1, at="all_reduce", nth=4)])


@pytest.mark.parametrize(
    "op", ["all_reduce", "send", "store_set", "monitored_barrier", "new_group"]
)
def test_cap_shortens_the_wait_for_a_late_rank(faultinject, op):
    def job():
        dist.init_process_group("gloo", timeout=timedelta(hours=1))
        store, is_late = dist.distributed_c10d._get_default_store(), dist.get_rank() == 1
        dist.all_reduce(torch.ones(1))
        dist.send(torch.ones(1), 0) if is_late else dist.recv(torch.ones(1), 1)
        store.set("key", "value") if is_late else store.wait(["key"], timedelta(hours=1))
        dist.monitored_barrier(timeout=timedelta(hours=1))
        dist.new_group([0, 1], timeout=timedelta(hours=1))

    faults = [Delay(ranks=1, at=op, duration="3s"), Kill(ranks=1, at=op)]
    run = faultinject.run(job, faults=faults, cap_timeouts="1500ms")

    assert run.symptom in ("collective_timeout", "store_timeout")
    run.expect(culprits=[1])


@pytest.mark.parametrize("backend", ["gloo", "nccl-emulated"])
def test_cap_spares_start_up_and_says_so(faultinject, backend):
    late = Delay(ranks=1, at="init", duration="3s")
    run = faultinject.run(train, faults=[late], cap_timeouts="2s", backend=backend)

    run.expect(status="completed")
    assert any("init_process_group" in note for note in run.notes)


def test_failed_expectation_tells_the_story(faultinject):
    run = faultinject.run(
        train, faults=[Hang(ranks=1, at="all_reduce")], cap_timeouts="1s", deadline="4s"
    )

    with pytest.raises(AssertionError) as failure:
        run.expect(status="completed")
    for part in ("got hung", "struck by hang", "Timed out waiting 1000ms", "rank 1 (culprit)"):
        assert part in str(failure.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"faults": ["hang at=allreduse"]}, 'Did you mean "all_reduce"'),
        ({"faults": ["hang ranks=5"]}, "rank 5 is out of range"),
        ({"faults": ["hang at=barrier group=tp"]}, "give the members"),
        ({"faults": [Kill]}, "is not a fault"),
        ({"backend": "ncl"}, 'Did you mean "nccl"'),
        ({"deadline": "soon"}, "not a duration"),
        ({"max_restarts": 1}, 'Use "torchrun"'),
        ({"ranks": 1000}, "from 1 to 64"),
    ],
)
def test_bad_argument_is_refused_before_anything_runs(arguments, words):
    with pytest.raises(hangsim.ScenarioError, match=words):
        hangsim.inject(train, **{"ranks": 2, **arguments})


def test_function_written_for_mp_spawn_is_told_where_its_rank_is():
    with pytest.raises(hangsim.ScenarioError, match=r"argument: 'rank'.*RANK"):
        hangsim.inject(lambda rank: None, ranks=2)


@pytest.mark.parametrize("code", ["import endless", "import time; time.sleep(600)"])
def test_deadline_before_any_rank_has_come_to_init_blames_nobody(tmp_path, code):
    (tmp_path / "endless.py").write_text("import time\ntime.sleep(600)\n")
    command = [sys.executable, "-c", code]

    run = hangsim.inject(command, ranks=2, deadline="3s", env={"PYTHONPATH": tmp_path})

    assert (run.status, run.symptom, run.culprits) == ("hung", None, [])
    assert "still starting: ranks 0-1" in run.explanation
    assert "deadline is too short" in run.explanation


def test_deadline_before_the_launcher_has_started_a_rank_is_called_too_short():
    run = hangsim.inject([sys.executable, "-c", "import time; time.sleep(600)"], deadline="0.5s")

    assert (run.status, run.culprits) == ("hung", [])
    assert "deadline is too short" in run.explanation


@pytest.mark.parametrize(
    ("start_s", "stuck_in", "culprits"),
    [(0, "sleep", [1]), (0, "import", [1]), (4, "sleep", [1]), (4, "import", [])],
)
def test_rank_that_is_awaited_in_init_is_excused_only_for_a_slower_import(
    tmp_path, start_s, stuck_in, culprits
):
    (tmp_path / "endless.py").write_text("import time\ntime.sleep(600)\n")

    def job():
        sys.path.insert(0, str(tmp_path))
        if os.environ["RANK"] == "1":
            __import__("endless") if stuck_in == "import" else time.sleep(600)
        time.sleep(start_s)
        train()

    run = hangsim.inject(job, ranks=2, deadline=start_s + 3)

    assert (run.status, run.culprits) == ("hung", culprits)
    assert ("still starting: rank 1" in run.explanation) == (not culprits)


def test_rank_that_a_fault_holds_before_init_is_blamed_alone(tmp_path):
    (tmp_path / "mydata.py").write_text("import time\ndef load(): time.sleep(600)\n")

    def job():
        sys.path.insert(0, str(tmp_path))
        __import__("mydata").load()

    run = hangsim.inject(job, ranks=2, faults=[Hang(ranks=1, at="mydata:load")], deadline="3s")

    assert run.culprits == [1]


@pytest.mark.parametrize(("version", "is_noted"), [("2.4.1+cpu", True), ("2.8.0", False)])
def test_torch_older_than_any_that_is_tested_gets_a_note(faultinject, version, is_noted):
    def job():
        torch.__version__ = version
        train()

    run = faultinject.run(job)

    run.expect(status="completed")
    assert any("tested on torch 2.8 and later" in note for note in run.notes) == is_noted


def test_a_groups_own_monitored_barrier_waits_under_the_groups_timeout(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.new_group(timeout=timedelta(days=10_000)).monitored_barrier()

    faults = ["hang ranks=0 at=monitored_barrier"]
    run = faultinject.run(job, faults=faults, fast_forward=True, deadline="2h")

    assert [wait.timeout.value_s for wait in run.stuck] == [10_000 * 86_400]
