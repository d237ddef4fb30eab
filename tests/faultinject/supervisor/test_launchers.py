"""A launcher without agents does what its row of rules says."""

import signal
import time

import pytest

import hangsim
from hangsim.faultinject.evidence.reading import JobEvidence, Spawned
from hangsim.faultinject.supervisor.launchers import ImitatedLauncher, RankProgram
from hangsim.scenarios.pytorch.launchers import LauncherRules

NODES = [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("rules", "signalled"),
    [
        (LauncherRules(), []),
        (LauncherRules(ends="node"), [1, 2]),
        (LauncherRules(ends="node", one_at_a_time=True), [1]),
        (LauncherRules(ends="job"), [1, 2, 3, 4]),
    ],
)
def test_failed_rank_gets_those_signalled_that_the_rules_name(tmp_path, rules, signalled):
    ranks = {("host", pid): Spawned("host", pid, node, tmp_path) for pid, node in enumerate(NODES)}
    evidence = JobEvidence(tmp_path, spawned=ranks)
    launcher = ImitatedLauncher(RankProgram("play"), NODES, rules)
    assert launcher.react(evidence) == []

    ranks["host", 0].exit_code, ranks["host", 0].ended = 1, 5.0

    assert launcher.react(evidence) == [(pid, signal.SIGTERM) for pid in signalled]
    assert launcher.react(evidence) == []


def two_ranks(folder, exit_code, ended):
    ranks = [Spawned("host", 0, 0, folder, exit_code, ended), Spawned("host", 1, 0, folder)]
    return JobEvidence(folder, spawned={("host", each.pid): each for each in ranks})


def test_sigcont_goes_before_sigterm(tmp_path):
    rules = LauncherRules(ends="job", continues_first=True)

    orders = ImitatedLauncher(RankProgram("play"), [0, 0], rules).react(two_ranks(tmp_path, 1, 5.0))

    assert orders == [(1, signal.SIGCONT), (1, signal.SIGTERM)]


def test_wait_counts_from_a_clean_exit_and_is_scaled(tmp_path):
    launcher = ImitatedLauncher(RankProgram("play"), [0, 0], LauncherRules(wait_s=600), 0.1)
    assert launcher.react(two_ranks(tmp_path, 0, time.time())) == []

    overdue = two_ranks(tmp_path, 0, time.time() - 61)

    assert launcher.react(overdue) == [(1, signal.SIGKILL)]
    assert launcher.react(overdue) == []


def on_both_engines(steps, faults, timeouts=(), **stack):
    scenario = hangsim.load(
        {
            "cluster": {"nodes": 1, "ranks_per_node": 3},
            "stack": {"backend": "gloo", **stack},
            "timeouts": {"process_group": "10m", **dict(timeouts)},
            "program": [{"op": "init"}, {"op": "barrier"}, *steps],
            "faults": faults,
        }
    )
    real, simulated = hangsim.run(scenario, fast_forward=True), hangsim.simulate(scenario)
    assert outcome(real) == outcome(simulated)
    return real, simulated


def outcome(run):
    return run.status, run.symptom, run.culprits, run.rank(1).fate, run.rank(1).exit_code


def test_slurm_ends_a_frozen_rank_without_the_grace():
    real, _ = on_both_engines(
        [{"op": "all_reduce"}],
        ["freeze ranks=1 at=all_reduce"],
        launcher="slurm",
        env={"SLURM_KILL_BAD_EXIT": 1},
    )

    assert outcome(real) == ("failed", "collective_timeout", [1], "terminated", -signal.SIGTERM)


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
def test_time_limit_ends_a_frozen_rank_without_the_grace(launcher):
    real, _ = on_both_engines(
        [{"op": "all_reduce"}], ["freeze ranks=1 at=all_reduce"], {"job": "5m"}, launcher=launcher
    )

    assert outcome(real) == ("failed", "killed", [1], "terminated", -signal.SIGTERM)


@pytest.mark.parametrize("faults", [[], ["hang ranks=1 at=save"]])
def test_srun_with_wait_kills_a_rank_that_outlasts_a_clean_exit(faults):
    real, simulated = on_both_engines(
        [{"op": "work", "name": "save", "takes": "5m", "ranks": 1}],
        faults,
        launcher="slurm",
        env={"SLURM_WAIT": 60},
    )

    assert (real.symptom, real.rank(1).exit_code) == ("killed", -signal.SIGKILL)
    assert real.message == simulated.message
    assert real.detected_at_s >= 60
