"""A launcher without agents does what its row of rules says."""

import signal

import pytest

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
