"""What starts a job's ranks, and what it does when one of them fails."""

import contextlib
import json
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from hangsim.diagnosis import render
from hangsim.scenarios.pytorch.launchers import LauncherRules
from hangsim.scenarios.pytorch.versions import NEWEST

from ..evidence.reading import JobEvidence, Spawned
from ..keeper.process import ENTRIES, Spawn
from ..protocol.clock import JobClock

#: A pid, and the signal that it is to get.
Order = tuple[int, int]


@dataclass(frozen=True)
class LaunchSite:
    """Where a job runs."""

    env: dict[str, str]
    cwd: str
    #: Free for the store, and kept from every other job.
    port: int
    scratch: Path
    #: The keeper has torch loaded, so a process can be a fork of it.
    is_warm: bool


@dataclass(frozen=True)
class RankProgram:
    """What each rank runs: one of the agent's `entries`, or else a command."""

    entry: str | None = None
    command: Sequence[str] = ()


class Countdown(NamedTuple):
    """A launcher's timer: when it will kill the ranks that are left, and what it then prints."""

    due: float
    message: str


class JobLauncher(Protocol):
    """What stands where torchrun does: it says what to start, and whom to signal."""

    def spawns(self, site: LaunchSite) -> list[Spawn]: ...

    def react(self, evidence: JobEvidence) -> list[Order]:
        """Called some fifty times a second."""

    def countdown(self, evidence: JobEvidence) -> Countdown | None:
        """Its timer, once that runs."""


@dataclass
class Command:
    """A command that starts its ranks itself."""

    command: Sequence[str]

    def spawns(self, site: LaunchSite) -> list[Spawn]:
        return [Spawn(list(self.command), site.env, site.cwd)]

    def react(self, evidence: JobEvidence) -> list[Order]:
        return []

    def countdown(self, evidence: JobEvidence) -> Countdown | None:
        return None


@dataclass
class ImitatedLauncher:
    """A launcher without agents, such as srun or DeepSpeed's, played from its row of rules.

    It starts each rank with the variables that torchrun would give it.
    """

    program: RankProgram
    #: The node of each rank.
    nodes: list[int]
    rules: LauncherRules = field(default_factory=LauncherRules)
    #: Real seconds for each of `rules.wait_s`.
    time_scale: float = 1.0
    _signalled: dict[int, float] = field(default_factory=dict)
    _has_killed_all: bool = False

    def spawns(self, site: LaunchSite) -> list[Spawn]:
        entry = self.program.entry
        is_warm = site.is_warm and entry is not None
        cold = [sys.executable, "-u", *ENTRIES, entry] if entry else list(self.program.command)
        arguments = [entry] if entry and is_warm else cold
        return [
            Spawn(arguments, site.env | self._variables(rank, site), site.cwd, node, is_warm)
            for rank, node in enumerate(self.nodes)
        ]

    def react(self, evidence: JobEvidence) -> list[Order]:
        rules = self.rules
        # A Run tells only the first report, and `first_of_node` makes that one too.
        for process in evidence.processes.values() if rules.reports != "nobody" else ():
            process.life.is_reported = True
        countdown = self.countdown(evidence)
        if countdown and evidence.clock.is_past(countdown.due):
            left = [] if self._has_killed_all else _living(evidence)
            self._has_killed_all = True
            return [(each.pid, signal.SIGKILL) for each in left]
        failed_nodes = {each.node for each in evidence.spawned.values() if each.exit_code}
        if rules.ends == "nobody" or not failed_nodes:
            return []
        living = _living(evidence)
        by_node = [[each for each in living if each.node == node] for node in failed_nodes]
        orders = []
        for doomed in by_node if rules.ends == "node" else [living]:
            targets = doomed[:1] if rules.one_at_a_time else doomed
            orders += terminate(targets, self._signalled, rules, evidence.clock)
        return orders

    def countdown(self, evidence: JobEvidence) -> Countdown | None:
        wait_s, name = self.rules.wait_s, self.rules.wait_message
        exits = [each.ended for each in evidence.spawned.values() if each.ended]
        if not (wait_s and exits):
            return None
        message = render(name, NEWEST, seconds=wait_s) if name else "The launcher's wait was over."
        return Countdown(min(exits) + wait_s * self.time_scale, message)

    def _variables(self, rank: int, site: LaunchSite) -> dict[str, str]:
        node = self.nodes[rank]
        variables = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "LOCAL_RANK": self.nodes[:rank].count(node),
            "GROUP_RANK": node,
            "WORLD_SIZE": len(self.nodes),
            "ROLE_WORLD_SIZE": len(self.nodes),
            "LOCAL_WORLD_SIZE": self.nodes.count(node),
            "GROUP_WORLD_SIZE": len(set(self.nodes)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": site.port,
        }
        return {name: str(value) for name, value in variables.items()}


@dataclass
class RealTorchrun:
    """The real one: an agent for each node."""

    program: RankProgram
    nodes: list[int]
    max_restarts: int = 0
    rendezvous: str = "static"
    rendezvous_timeout_s: int = 600

    def spawns(self, site: LaunchSite) -> list[Spawn]:
        spawns = []
        for node in sorted(set(self.nodes)):
            ranks = [rank for rank, each in enumerate(self.nodes) if each == node]
            arguments = ["torchrun", json.dumps(ranks), *self._options(node, site)]
            if self.program.entry:
                arguments += [*ENTRIES, self.program.entry]
            else:
                arguments += ["--no-python", *self.program.command]
            arguments = arguments if site.is_warm else [sys.executable, *ENTRIES, *arguments]
            spawns.append(Spawn(arguments, site.env, site.cwd, node, site.is_warm))
        return spawns

    def react(self, evidence: JobEvidence) -> list[Order]:
        return []

    def countdown(self, evidence: JobEvidence) -> Countdown | None:
        return None

    def _options(self, node: int, site: LaunchSite) -> list[str]:
        options = [
            f"--nnodes={len(set(self.nodes))}",
            f"--nproc-per-node={self.nodes.count(node)}",
            f"--max-restarts={self.max_restarts}",
            f"--log-dir={site.scratch / f'torchrun{node}'}",
            "--local-addr=127.0.0.1",
        ]
        timeout_s = self.rendezvous_timeout_s
        if self.rendezvous == "static":
            return [
                *options,
                f"--node-rank={node}",
                "--master-addr=127.0.0.1",
                f"--master-port={site.port}",
                f"--rdzv-conf=timeout={timeout_s}",
            ]
        return [
            *options,
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{site.port}",
            f"--rdzv-conf=is_host={int(node == 0)},join_timeout={timeout_s},"
            f"read_timeout={min(timeout_s, 60)}",
        ]


def terminate(
    targets: Sequence[Spawned], signalled: dict[int, float], rules: LauncherRules, clock: JobClock
) -> list[Order]:
    """SIGTERM at first, and SIGKILL once the grace is over. `signalled` remembers since when."""
    orders: list[Order] = []
    for target in targets:
        if target.pid not in signalled:
            signalled[target.pid] = clock.time()
            if rules.continues_first:
                orders.append((target.pid, signal.SIGCONT))
            orders.append((target.pid, signal.SIGTERM))
        if clock.is_past(signalled[target.pid] + rules.grace_s):
            signalled[target.pid] = float("inf")
            orders.append((target.pid, signal.SIGKILL))
    return orders


def _living(evidence: JobEvidence) -> list[Spawned]:
    return [each for each in evidence.spawned.values() if each.ended is None]


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the store can listen on, and that the kernel meanwhile gives to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
