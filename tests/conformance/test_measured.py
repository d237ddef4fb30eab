"""Holds the simulator and each real backend to what plain PyTorch was measured to do.

Cases are fast-forwarded at their own times, and the basic ones are also played in real time.
Several are played at once, and one test reports on its whole batch.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hangsim
from hangsim.faultinject import host

MEASURED = Path(__file__).parent / "measured"
CASES = [path.parent.relative_to(MEASURED).as_posix() for path in MEASURED.rglob("scenario.yaml")]
# Its watchdogs took 11 s to print a stack, so the frozen rank woke before they aborted. The same
# scenario is `frozen-past-the-timeout-quick-dump`, where they took 2 s and it did not.
SLOW_DUMP = "hard/nccl/frozen-past-the-timeout"
# The simulator takes all of `nccl-once`. Real processes take one case for each mechanism.
ONE_OF_EACH_KIND = [
    "backend-string-barrier-hang",
    "barrier-against-all-reduce-at-first",
    "blocking-wait-barrier",
    "blocking-wait-queued-long-before-sync",
    "both-send-small",
    "cleanup-only-short-heartbeat",
    "desync-debug-in-mode-0",
    "eager-killed-before-first-use",
    "exit-at-first-gather",
    "exit-long-before-first-barrier",
    "frozen-store-host",
    "frozen-store-host-before-destroy",
    "frozen-store-host-thaws",
    "gather-after-all-to-all",
    "hang-at-first-tree-4-3",
    "large-broadcast-last-rank-hangs",
    "monitoring-off",
    "tree-only-broadcast",
    "variable-async-error-handling-true",
]


def departures(folder, mode, time_scale=1, fast_forward=False):
    observed = json.loads((folder / "observed.json").read_text())
    scenario = hangsim.load(folder / "scenario.yaml")
    if mode == "simulated":
        run = hangsim.simulate(scenario)
    else:
        run = hangsim.run(scenario, backend=mode, time_scale=time_scale, fast_forward=fast_forward)
    fates = [run.rank(rank).fate for rank in range(scenario.world_size)]
    right_fates = observed["fates"] or [[fate] for fate in fates]
    holds = {
        "mode": run.mode == mode,
        "status": run.status in observed["status"],
        "symptom": observed["symptom"] is None or run.symptom in observed["symptom"],
        "culprits": observed["culprits"] in (None, run.culprits),
        "fates": all(fate in right for fate, right in zip(fates, right_fates, strict=True)),
    }
    if observed["detected_at_s"] and run.detected_at_s is not None:
        earliest, latest = observed["detected_at_s"]
        if mode != "simulated" and "client socket has timed out" in run.message:
            # torch's one retry comes after a random pause of 0.5 to 1.5 times the timeout.
            timeout_s = scenario.timeouts.process_group
            earliest, latest = 0.5 * timeout_s, 2.5 * timeout_s
        holds["time"] = earliest - 1 <= run.detected_at_s <= latest + 1
    wrong = [name for name, is_right in holds.items() if not is_right]
    return wrong and f"{folder.name} differs in {wrong} from {observed}:\n{run.story()}"


def launched_by(launcher, measured_on):
    cases = (case for case in sorted(CASES) if case.rpartition("/")[0] == measured_on)
    return [
        case
        for case in cases
        if case != SLOW_DUMP
        and hangsim.load(MEASURED / case / "scenario.yaml").stack.launcher == launcher
    ]


def check(batch, backend, time_scale=1, at_once=2, fast_forward=False):
    def play(case):
        return departures(MEASURED / case, backend, time_scale, fast_forward)

    with ThreadPoolExecutor(at_once) as pool:
        found = list(pool.map(play, batch))
    assert batch
    assert not any(found), "\n\n".join(filter(None, found))


@pytest.mark.parametrize("case", sorted(set(CASES) - {SLOW_DUMP}))
def test_simulation_ends_as_measured(case):
    assert not departures(MEASURED / case, "simulated")


def test_outcome_that_depends_on_the_machines_load_is_called_close():
    assert "differs in ['fates']" in departures(MEASURED / SLOW_DUMP, "simulated")
    assert "close call" in hangsim.simulate(MEASURED / SLOW_DUMP / "scenario.yaml").notes[-1]


@pytest.mark.parametrize(("launcher", "at_once"), [("none", 6), ("torchrun", 2)])
def test_gloo_ends_as_measured(launcher, at_once):
    check(launched_by(launcher, "gloo"), "gloo", 1, at_once)


@pytest.mark.parametrize(("launcher", "at_once"), [("none", 13), ("torchrun", 2)])
def test_emulated_nccl_ends_as_real_nccl_was_measured_to(launcher, at_once):
    check(launched_by(launcher, "nccl"), "nccl-emulated", 0.3, at_once)


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
@pytest.mark.parametrize("measured_on", ["gloo", "hard/gloo", "nccl", "hard/nccl"])
def test_fast_forwarded_job_ends_as_measured(measured_on, launcher):
    backend = "gloo" if measured_on.endswith("gloo") else "nccl-emulated"
    check(launched_by(launcher, measured_on), backend, fast_forward=True)


def test_emulated_nccl_has_each_mechanism_that_was_measured_once():
    check([f"nccl-once/{case}" for case in ONE_OF_EACH_KIND], "nccl-emulated", fast_forward=True)


@pytest.mark.gpu
@pytest.mark.skipif(not host.nccl(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("launcher", "at_once"), [("none", 8), ("torchrun", 4)])
def test_nccl_ends_as_measured(launcher, at_once):
    check(launched_by(launcher, "nccl"), "nccl", 1, at_once)


@pytest.mark.gpu
@pytest.mark.skipif(not host.nccl(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("launcher", "at_once"), [("none", 8), ("torchrun", 4)])
def test_nccl_ends_the_hard_cases_as_measured(launcher, at_once):
    check(launched_by(launcher, "hard/nccl"), "nccl", 1, at_once)
