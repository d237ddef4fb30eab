"""torchrun: an agent on each node, which watches that node's workers and no others."""

import math

import numpy as np

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Settings

from ..c10d.gate import Gate
from ..c10d.store import Store
from ..c10d.waits import Allowance
from ..processes.messages import Trouble
from ..time.arrays import Action, Ints, Mask, everyone, unique
from ..time.clock import NEVER, ticks
from .launcher import Launcher


class Torchrun(Launcher):
    """The elastic agents: they meet at a rendezvous, restart workers, and may host the store."""

    style = "agent"

    def __init__(self, settings: Settings, store: Store, attempt: int) -> None:
        waits = store.waits
        super().__init__(settings.launcher, waits.ranks, waits.reach.network)
        self._settings = settings
        self._store = store
        self._dynamic = settings.stack.rendezvous == "c10d"
        self._may_restart = attempt < settings.stack.max_restarts
        self._idle: Mask = np.zeros(self.nodes, np.bool_)
        """The agents whose workers are all gone."""
        barrier = settings.exit_barrier
        allowance = Allowance(barrier, "exit", None, ticks(barrier.value_s))
        self._patience = waits.make_deadlines(
            self.clock, self.nodes, None, self._give_up, lambda _: allowance
        )

    def rendezvous(self) -> list[Action]:
        timeout = self._settings.rendezvous
        per_node = self._network.cluster.ranks_per_node

        def expired(gate: Gate, seats: Ints) -> Trouble:
            self._may_restart = False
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
        nodes = unique(self._network.node[self._failures(ranks)])
        self._look_at(nodes[~self._stopping[nodes]])
        self._carry_on()

    def restarts(self) -> bool:
        """Every agent must come back to the rendezvous: none may have succeeded or given up."""
        return self._may_restart and bool((self._idle & self._stopping).all())

    def _look_at(self, nodes: Ints) -> None:
        self._look_soon(nodes, self._settings.facts.monitor_interval_s)

    def _look(self, nodes: Ints) -> None:
        super()._look(nodes)
        self._carry_on()

    def _carry_on(self) -> None:
        """An agent whose workers are gone waits for the others, to restart or to exit."""
        settings = self._settings
        empty = ~self._ranks.alive.reshape(self.nodes, -1).any(axis=1) & (self._poll.due == NEVER)
        newly = np.flatnonzero(empty & ~self._idle)
        self._idle |= empty
        if self._idle.all():
            self._patience.clear(np.arange(self.nodes))
            return
        failed = self._stopping[newly]
        wait_s = settings.exit_barrier.value_s * settings.facts.exit_barrier_after_failure
        if self._may_restart and failed.any():
            wait_s = settings.rendezvous.value_s
            if self._dynamic:
                # The other agents see a node waiting to join, and restart their workers too.
                self._look_at(np.flatnonzero(~self._stopping & ~self._idle))
        self._patience.set(newly[failed], self.clock.now + ticks(wait_s))
        self._patience.set(newly[~failed], self.clock.now + ticks(settings.exit_barrier.value_s))

    def _give_up(self, nodes: Ints) -> None:
        """The agents exit. Node 0's takes the store that it hosts with it."""
        self._may_restart = False
        finished = self._first_of_each_node(self._ranks_on(nodes[~self._stopping[nodes]]))
        text = self._journal.message("exit_barrier", seconds=self._settings.exit_barrier.value_s)
        self._journal.write(finished, text, self.style)
        self._journal.note("launcher", finished, reason("exit_barrier_expired"))
        if nodes[0] != 0:
            return
        if self._settings.agent_hosts_store:
            self._store.close()
        orphans = np.flatnonzero(~self._stopping & ~self._idle)
        if self._dynamic and orphans.size:
            first = self._first_of_each_node(self._ranks_on(orphans))
            text = self._journal.message("rendezvous_lost")
            self._journal.write(first, text, self.style)
            self._journal.report(first, Trouble("store_lost", text, outside=True))
            self._look_at(orphans)
