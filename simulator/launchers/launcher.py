"""A launcher that follows its row of the table: whom it names, whom it ends, and how soon."""

import numpy as np

from hangsim.scenarios.pytorch.launchers import LauncherRules

from ..cluster.network import Network
from ..processes.journal import Style
from ..processes.messages import Message, Trouble
from ..processes.ranks import SIGKILL, SIGTERM, Ranks
from ..time.arrays import NOBODY, Action, Ints, Mask, unique
from ..time.clock import NEVER, Phase, Timer, ticks
from ..time.state import Part
from .launch import Launch

_SIGNALS = {-6: "Aborted (core dumped)", -9: "Killed", -15: "Terminated"}


class Launcher(Part):
    """The program on each node that started its ranks: srun, DeepSpeed's launch.py, or a shell."""

    style: Style = "launcher"

    def __init__(self, rules: LauncherRules, ranks: Ranks, network: Network) -> None:
        super().__init__(ranks.clock)
        self.nodes = network.cluster.nodes
        self.has_agents = rules.has_agents
        self.last_act = self.clock.now
        self._rules = rules
        self._ranks = ranks
        self._journal = ranks.journal
        self._network = network
        self._stopping: Mask = np.zeros(self.nodes, np.bool_)
        """The nodes on which it has seen a failure."""
        self._sigterm = Timer(self.clock, ranks.size, Phase.LAUNCHER, self._send_sigterm, ranks.all)
        self._sigkill = Timer(self.clock, ranks.size, Phase.LAUNCHER, self._send_sigkill)
        self._poll = Timer(self.clock, self.nodes, Phase.LAUNCHER, self._look)
        self._has_seen_an_exit = False

    def rendezvous(self) -> list[Action]:
        """What happens before the script starts."""
        return []

    def on_exit(self, ranks: Ints) -> None:
        """These processes are gone."""
        if self._rules.wait_s and not self._has_seen_an_exit:
            due = self.clock.now + ticks(self._rules.wait_s)
            self.clock.at(due, Phase.LAUNCHER, lambda: self._stop_waiting(self._rules))
        self._has_seen_an_exit = True
        failed = self._failures(ranks)
        if not failed.size:
            return
        nodes = self.nodes_of(failed)
        if self._rules.poll_s is None:
            self._react(nodes, failed)
        else:
            self._look_soon(nodes[~self._stopping[nodes]], self._rules.poll_s)

    def next_launch(self, ended_at: int, before: int = NEVER) -> Launch | None:
        """Once nothing more happens: who starts again. Nobody does from the time `before` on."""
        return None

    def lose(self, nodes: Ints) -> None:
        """What it runs on these nodes, beside the ranks, is killed."""

    def take_signal(self, nodes: Ints, name: str) -> bool:
        """It gets a signal on these nodes. True if it then ends their ranks in its own way."""
        return False

    def nodes_of(self, ranks: Ints) -> Ints:
        return unique(self._network.node[ranks])

    def ranks_on(self, nodes: Ints) -> Ints:
        return self._ranks.all.reshape(self.nodes, -1)[nodes].ravel()

    def terminate(self, ranks: Ints, after: int | Ints = 0) -> None:
        """SIGTERM, which a frozen process does not take, and SIGKILL when the grace is over."""
        if self._rules.continues_first:
            self._ranks.thaw(ranks)
        self._sigterm.hasten(ranks, self.clock.now + after)
        self._sigkill.hasten(ranks, self.clock.now + after + ticks(self._rules.grace_s))

    def forget(self, ranks: Ints) -> None:
        self._sigterm.clear(ranks)
        self._sigkill.clear(ranks)

    def _look_soon(self, nodes: Ints, interval_s: float) -> None:
        interval, now = ticks(interval_s), self.clock.now
        self._poll.hasten(nodes, now + interval - (now - self.clock.start) % interval)

    def _look(self, nodes: Ints) -> None:
        self._stopping[nodes] = True
        self._react(nodes, self._failures(self.ranks_on(nodes)))

    def _react(self, nodes: Ints, failed: Ints) -> None:
        rules = self._rules
        doomed = {"nobody": NOBODY, "node": self.ranks_on(nodes), "job": self._ranks.all}[
            rules.ends
        ]
        alive = self._ranks.alive[doomed]
        if rules.signal_message:
            # One that goes through its ranks in turn names each, dead or alive.
            named = doomed if rules.one_at_a_time else doomed[alive]
            self._journal.write(named, self._message(rules.signal_message), self.style)
        if rules.failure_message:
            named = failed if rules.reports == "every_rank" else self._first_of_each_node(failed)
            self._report(named, self._message(rules.failure_message))
        turn = np.zeros_like(doomed)
        if rules.one_at_a_time:
            # Each rank that does not take SIGTERM holds up the rest for a whole grace period.
            deaf = self._ranks.frozen[doomed].reshape(-1, self._network.cluster.ranks_per_node)
            turn = (deaf.cumsum(axis=1) - deaf).ravel() * ticks(rules.grace_s)
        self.terminate(doomed[alive], turn[alive])

    def _stop_waiting(self, rules: LauncherRules) -> None:
        ranks = self._ranks
        left = np.flatnonzero(ranks.remaining)
        if left.size and rules.wait_message:
            text = self._journal.message(rules.wait_message, seconds=rules.wait_s)
            self._journal.write(left[:1], text, self.style)
            ranks.report(left, Trouble("killed", text, outside=True))
        how = "SIGKILL, as the wait after the first exit was over"
        # Later in this instant, so that the culprits are found among ranks that still live.
        self.clock.at(self.clock.now, Phase.LAUNCHER, lambda: self._end(left, SIGKILL, how))

    def _message(self, name: str) -> Message:
        """With every field that a launcher's format may use."""
        codes, per_node = self._ranks.exit_code, self._network.cluster.ranks_per_node
        return self._journal.message(
            name,
            host=self._network.host,
            rank=lambda rank: rank,
            local_rank=lambda rank: rank % per_node,
            pid=pid,
            code=lambda rank: codes[rank],
            how=lambda rank: _how(int(codes[rank])),
        )

    def _report(self, failed: Ints, text: Message) -> None:
        """Logs a failure, which is the job's symptom if the rank itself said nothing."""
        ranks = self._ranks
        self.last_act = self.clock.now
        self._journal.write(failed, text, self.style)
        silent = failed[ranks.failed[failed] & ~ranks.has_error[failed]]
        signalled = ranks.exit_code[silent] < 0
        ranks.report(silent[signalled], Trouble("killed", text))
        ranks.report(silent[~signalled], Trouble("user_error", text))

    def _failures(self, ranks: Ints) -> Ints:
        """Those of these ranks whose process has ended badly."""
        ended_badly: Mask = ~self._ranks.alive[ranks] & (self._ranks.exit_code[ranks] != 0)
        return ranks[ended_badly]

    def _first_of_each_node(self, ranks: Ints) -> Ints:
        return ranks[np.flatnonzero(np.diff(self._network.node[ranks], prepend=-1))]

    def _send_sigterm(self, ranks: Ints) -> None:
        self._end(ranks, SIGTERM, "SIGTERM")

    def _send_sigkill(self, ranks: Ints) -> None:
        self._end(ranks, SIGKILL, "SIGKILL, as SIGTERM did nothing")

    def _end(self, ranks: Ints, exit_code: int, how: str) -> None:
        self._journal.note("launcher", ranks[self._ranks.remaining[ranks]], f"was ended by {how}")
        self._ranks.end(ranks, "terminated", exit_code)


def _how(exit_code: int) -> str:
    return _SIGNALS.get(exit_code, f"Exited with exit code {exit_code}")


def pid(rank: int) -> int:
    return 1000 + rank
