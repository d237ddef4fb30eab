"""torchrun: an agent on each node, which watches that node's workers and no others."""

import math

import numpy as np

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Settings
from hangsim.scenarios.faults import SIGNALS
from hangsim.scenarios.pytorch.launchers import TORCHRUN_HANDLES

from ..c10d.gate import Gate
from ..c10d.store import Store
from ..c10d.waits import Allowance
from ..processes.messages import Trouble
from ..time.arrays import NOBODY, Action, Ints, Mask, everyone
from ..time.clock import NEVER, Phase, ticks
from .launch import Launch
from .launcher import Launcher


class Torchrun(Launcher):
    """The elastic agents: they meet at a rendezvous, restart workers, and may host the store."""

    style = "agent"

    def __init__(self, settings: Settings, store: Store, launch: Launch) -> None:
        waits = store.waits
        super().__init__(settings.launcher, waits.ranks, waits.reach.network)
        self._settings = settings
        self._store = store
        self._launch = launch
        self._dynamic = settings.restart.together
        self._has_budget: Mask = launch.counts < settings.stack.max_restarts
        self._charged: Mask = np.zeros(self.nodes, np.bool_)
        """The agents whose own workers have failed. The rest stop theirs only to follow."""
        self._has_left: Mask = launch.starts == NEVER
        self._idle = self._has_left.copy()
        """The agents whose workers are all gone."""
        self._idle_at: Ints = np.full(self.nodes, NEVER)
        self._store_closes_at = launch.store_closes_at
        self._ranks.leave_out(self._has_left[self._network.node])
        if launch.store_closes_at < NEVER:
            self.clock.at(launch.store_closes_at, Phase.LAUNCHER, store.close)
        barrier = settings.exit_barrier
        allowance = Allowance(barrier, "exit", None, ticks(barrier.value_s))
        self._patience = waits.make_deadlines(
            self.clock, self.nodes, None, self._give_up, lambda _: allowance
        )

    def rendezvous(self) -> list[Action]:
        if self._launch.number and not self._dynamic:
            # The static rendezvous finds its own old keys, and waits for nobody.
            return [self._start_alone]
        timeout = self._settings.rendezvous
        per_node = self._network.cluster.ranks_per_node

        def expired(gate: Gate, seats: Ints) -> Trouble:
            self._has_budget[:] = False
            if self._dynamic:
                return Trouble(
                    "rendezvous_timeout", self._journal.message("rendezvous_timeout"), timeout
                )
            if not gate.arrived[0, 0]:
                return self._store.no_server(timeout)
            text = self._journal.message(
                "clients_missing",
                seconds=math.floor(timeout.value_s) + 1,
                joined=int(gate.there().sum()) // per_node,
                size=self.nodes,
            )
            return Trouble("rendezvous_timeout", text, timeout)

        gate = Gate(
            self._store.waits, self._ranks.all[None], everyone, timeout=timeout, on_timeout=expired
        )
        return [gate.entrance(self._ranks.all)]

    def on_exit(self, ranks: Ints) -> None:
        nodes = self.nodes_of(self._failures(ranks))
        self._look_at(nodes[~self._stopping[nodes]])
        self._carry_on(self.nodes_of(ranks))

    def next_launch(self, ended_at: int, before: int = NEVER) -> Launch | None:
        launch, back = self._launch, self._restarting & self._idle
        counts = launch.counts + self._charged
        if self._dynamic:
            # Every agent must come back to the rendezvous: none may have succeeded or given up.
            starts = np.full(self.nodes, ended_at)
            is_on = back.all() and ended_at < before
            return Launch(launch.number + 1, starts, counts) if is_on else None
        back &= self._idle_at < min(before, self._store_closes_at)
        starts = np.where(back, self._idle_at, NEVER)
        closes_at = self._store_closes_at
        return Launch(launch.number + 1, starts, counts, closes_at) if back.any() else None

    def lose(self, nodes: Ints) -> None:
        self._stopping[nodes] = self._idle[nodes] = True
        self._poll.clear(nodes)
        if nodes[0] == 0:
            self._store_closes_at = self.clock.now
        self._give_up(nodes)

    def take_signal(self, nodes: Ints, name: str) -> bool:
        """An agent passes on the signals that it handles, and dies of any other."""
        ranks = self.ranks_on(nodes)
        ranks = ranks[self._ranks.alive[ranks]]
        text = self._journal.message("death_signal", number=SIGNALS[name])
        if ranks.size:
            self._journal.report(ranks, Trouble("killed", text, outside=True))
        if name not in TORCHRUN_HANDLES:
            self.clock.at(self.clock.now, Phase.LAUNCHER, lambda: self.lose(nodes))
            return False
        self._journal.write(self._first_of_each_node(ranks), text, self.style)
        self._stopping[nodes] = self._has_left[nodes] = True
        self.terminate(ranks)
        return True

    @property
    def _restarting(self) -> Mask:
        return self._stopping & ~self._has_left & (self._has_budget | ~self._charged)

    def _start_alone(self, ranks: Ints) -> Ints:
        self._ranks.wake.set(ranks, self._launch.starts[self._network.node[ranks]])
        return NOBODY

    def _look_at(self, nodes: Ints) -> None:
        self._look_soon(nodes, self._settings.facts.monitor_interval_s)

    def _look(self, nodes: Ints) -> None:
        # A worker that is on its way out is gone before a following agent has heard of the restart.
        ranks, workers = self._ranks, self.ranks_on(nodes)
        remaining = ranks.running[workers] | ranks.lingering[workers]
        failing = ~remaining & (ranks.exit_code[workers] != 0)
        self._charged[nodes] = failing.reshape(nodes.size, -1).any(axis=1)
        super()._look(nodes)
        self._carry_on(nodes)

    def _carry_on(self, nodes: Ints) -> None:
        """An agent whose workers are gone waits for the others, to restart or to exit."""
        settings = self._settings
        empty = ~self._ranks.alive.reshape(self.nodes, -1)[nodes].any(axis=1)
        newly = nodes[empty & (self._poll.due[nodes] == NEVER) & ~self._idle[nodes]]
        self._idle[newly] = True
        self._idle_at[newly] = self.clock.now
        restarting = self._restarting[newly]
        barrier = ticks(settings.exit_barrier.value_s)
        waits_at_barrier = ~self._stopping[newly] | settings.facts.exit_barrier_after_failure
        leaving, leaves_at = (
            newly[~restarting],
            self.clock.now + barrier * waits_at_barrier[~restarting],
        )
        if 0 in leaving:
            self._store_closes_at = int(leaves_at[0])
        if self._idle.all():
            self._patience.clear(np.arange(self.nodes))
            return
        self._patience.set(leaving, leaves_at)
        if self._dynamic and restarting.any():
            # The other agents see a node waiting to join, and restart their workers too.
            self._look_at(np.flatnonzero(~self._stopping & ~self._idle))
            due = self.clock.now + ticks(settings.rendezvous.value_s)
            self._patience.set(newly[restarting], due)

    def _give_up(self, nodes: Ints) -> None:
        """The agents exit. Node 0's takes the store that it hosts with it."""
        self._has_left[nodes] = True
        finished = self._first_of_each_node(self.ranks_on(nodes[~self._stopping[nodes]]))
        text = self._journal.message("exit_barrier", seconds=self._settings.exit_barrier.value_s)
        self._journal.write(finished, text, self.style)
        self._journal.note("launcher", finished, reason("exit_barrier_expired"))
        if nodes[0] != 0:
            return
        if self._settings.agent_hosts_store:
            self._store.close()
        orphans = np.flatnonzero(~self._stopping & ~self._idle)
        if self._dynamic and orphans.size:
            first = self._first_of_each_node(self.ranks_on(orphans))
            text = self._journal.message("rendezvous_lost")
            self._journal.write(first, text, self.style)
            self._journal.report(first, Trouble("store_lost", text, outside=True))
            self._has_left[orphans] = True
            self._look_at(orphans)
