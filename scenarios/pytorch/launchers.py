"""What each launcher does when one of its ranks fails. Both engines play a row of this table."""

from dataclasses import dataclass, replace
from typing import Literal

from .variables import Variables

LAUNCHER_GRACE_S = 30.0
"""Between a launcher's SIGTERM and its SIGKILL."""


@dataclass(frozen=True)
class LauncherRules:
    """The program that starts a job's ranks. The defaults are those of one that then looks away."""

    has_agents: bool = False
    """torchrun's: they meet at a rendezvous and restart ranks. Each engine has a class for them."""
    poll_s: float | None = None
    """How often it looks at its ranks. None if it hears of an exit at once."""
    reports: Literal["nobody", "every_rank", "first_of_node"] = "nobody"
    """Which of the ranks that have failed it names."""
    ends: Literal["nobody", "node", "job"] = "nobody"
    """Whom it then sends SIGTERM, and SIGKILL after the grace."""
    ends_only_with: str | None = None
    """A variable without which it ends nobody."""
    one_at_a_time: bool = False
    """Whether it waits for each rank to be gone before it signals the next."""
    continues_first: bool = False
    """Whether SIGCONT goes before SIGTERM, so that a frozen rank ends at once too."""
    wait_s: float | None = None
    """How long after the first exit of any rank, a clean one too, it kills all the rest."""
    wait_variable: str | None = None
    """The variable that gives `wait_s`."""
    grace_s: float = LAUNCHER_GRACE_S
    failure_message: str | None = None
    """What it prints of a failed rank: the name of a format in `diagnosis.catalogue.messages`."""
    signal_message: str | None = None
    """Likewise, of each rank that it signals."""
    wait_message: str | None = None
    """Likewise, when `wait_s` is over."""
    outer: "LauncherRules | None" = None
    """What starts its agents, one on each node, and treats each as a rank of its own."""


LAUNCHERS = {
    "none": LauncherRules(),
    "torchrun": LauncherRules(
        has_agents=True,
        reports="every_rank",
        ends="node",
        failure_message="torchrun_failed",
        signal_message="torchrun_signal",
    ),
    "deepspeed": LauncherRules(
        poll_s=1.0,
        reports="first_of_node",
        ends="node",
        one_at_a_time=True,
        failure_message="deepspeed_failed",
        signal_message="deepspeed_kill",
    ),
    "slurm": LauncherRules(
        reports="every_rank",
        ends="job",
        ends_only_with="SLURM_KILL_BAD_EXIT",
        continues_first=True,
        wait_variable="SLURM_WAIT",
        failure_message="srun_failed",
        wait_message="srun_waited",
    ),
}
LAUNCHERS["slurm+torchrun"] = replace(LAUNCHERS["torchrun"], outer=LAUNCHERS["slurm"])

SCHEDULER = LAUNCHERS["slurm"]
"""Whatever launches the ranks, the time limit ends them as Slurm does."""


def launcher_rules(name: str, variables: Variables) -> LauncherRules:
    """A launcher's row, as its variables change it."""
    return _as_set(LAUNCHERS[name], variables)


def _as_set(rules: LauncherRules, variables: Variables) -> LauncherRules:
    if rules.outer:
        rules = replace(rules, outer=_as_set(rules.outer, variables))
    if rules.ends_only_with and not variables.meaning(rules.ends_only_with, 0):
        rules = replace(rules, ends="nobody")
    if rules.wait_variable:
        rules = replace(rules, wait_s=variables.meaning(rules.wait_variable, 0) or None)
    return rules


#: The signals that torchrun passes on to its workers before it exits.
TORCHRUN_HANDLES = ("TERM", "INT", "HUP", "QUIT")
