"""One attempt at a job: the parts of the model, wired together."""

import gc
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hangsim.diagnosis import EndedBy, WaitGraph
from hangsim.scenarios import Scenario, Settings

from .c10d.distributed import Distributed
from .c10d.gate import Gate
from .c10d.leftovers import Leftovers
from .c10d.store import Store
from .c10d.waits import Waits
from .cluster.network import Network
from .launchers.launch import Launch
from .launchers.launcher import Launcher
from .launchers.monitors import MOST_RESTARTS, RESTARTS_WITHOUT_PROGRESS, Heartbeats
from .launchers.scheduler import Scheduler
from .launchers.srun import TorchrunUnderSrun
from .launchers.torchrun import Torchrun
from .processes.journal import Journal
from .processes.ranks import Ranks
from .processes.reach import Reach
from .processes.shm import SharedMemory
from .program.checkpoints import Bookmark, Checkpoints
from .program.compiler import Compiler
from .program.durations import Durations
from .program.effects import Effects
from .program.faults import Faults
from .program.interpreter import Program
from .program.shortcuts import Shortcuts
from .program.shortcuts.lockstep import Lockstep
from .program.teardown import Teardown
from .program.triggers import FaultHistory
from .program.watcher import Watcher
from .reporting.graph import wait_graph
from .time.arrays import Ints, Mask
from .time.clock import NEVER, Clock, ticks

_RANKS_BETWEEN_COLLECTIONS = 100_000
_jobs_made = itertools.count(1)


def _free_earlier_jobs(world_size: int) -> None:
    """A job is a cycle of few objects but huge arrays, which Python by itself is slow to free."""
    if next(_jobs_made) % math.ceil(_RANKS_BETWEEN_COLLECTIONS / world_size) == 0:
        gc.collect()


@dataclass(frozen=True)
class Start:
    """What an attempt takes over from those before it."""

    launch: Launch
    leftovers: Leftovers = field(default_factory=Leftovers)
    checkpoint: Bookmark | None = None
    restarts_in_vain: int = 0
    """How many in a row a monitor has made from this checkpoint, if it made this one."""

    @classmethod
    def first(cls, scenario: Scenario) -> "Start":
        return cls(Launch.first(scenario.cluster.nodes))


class Job:
    """One attempt: from the launch of the ranks until they are gone, or nothing more can happen.

    It makes the parts, and passes on what one tells the others. No part knows it.
    """

    def __init__(
        self,
        scenario: Scenario,
        histories: list[FaultHistory],
        start: Start,
        watcher: Watcher,
        *,
        shortcuts: bool,
    ) -> None:
        _free_earlier_jobs(scenario.world_size)
        self.scenario = scenario
        self.settings = settings = Settings(scenario.stack, scenario.timeouts)
        self.start = start
        self.at_first_error: WaitGraph | None = None
        self._watcher = watcher

        horizon = NEVER - 1 if scenario.horizon is None else ticks(scenario.horizon)
        self.clock = Clock(int(start.launch.starts.min()), scenario.world_size, horizon)
        self.journal = Journal(self.clock, scenario.world_size, scenario.stack.torch)
        self.network = network = Network(self.clock, scenario.cluster)
        self.ranks = ranks = Ranks(self.journal, scenario.world_size)
        reach, shm = Reach(ranks, network), SharedMemory(ranks, scenario)
        self._waits = Waits(ranks, reach, watcher.deadlines)
        store = Store(self._waits, settings, start.launch.counts[network.node], start.leftovers)
        self.distributed = Distributed(scenario, settings, self._waits, shm, store)
        agents = TorchrunUnderSrun if settings.launcher.outer else Torchrun
        self.launcher = (
            agents(settings, store, start.launch)
            if settings.launcher.has_agents
            else Launcher(settings.launcher, ranks, network)
        )
        self.scheduler = Scheduler(ranks, network, self.launcher)
        self._heartbeats = Heartbeats(scenario, self._waits)
        effects = Effects(
            ranks, reach, shm, self.distributed, self.launcher, self._heartbeats, watcher.stalled
        )
        self.faults = Faults(histories, ranks, effects)
        program = Program(scenario, ranks, in_cohorts=shortcuts)
        self._checkpoints = Checkpoints(scenario, program)
        watcher.attach(program, self._waits)
        self._compile(program, reach, shortcuts and not watcher.sees_every_iteration)

        teardown = Teardown(scenario, histories, ranks, self.distributed.groups[0])
        monitor = self.distributed.monitor
        ranks.other_threads_end = lambda some: np.maximum(
            monitor.ends_at(some), teardown.ends_at[some]
        )
        reach.on_change.add(self._reach_has_changed)
        ranks.on_exit.add(self._processes_are_gone)
        if watcher.wants_culprits:
            self.journal.on_first_error.add(self._observe)

    def run(self) -> None:
        self.begin()
        self.clock.run()

    def begin(self) -> None:
        self.faults.start()
        if self.settings.job and self._watcher.heeds_time_limit:
            self.scheduler.enforce(self.settings.job)
        self.ranks.resume(self.ranks.all)

    @property
    def ended_by(self) -> EndedBy:
        if not self.ranks.remaining.any():
            return "exit"
        return "horizon" if self.clock.next_due() < NEVER else "deadlock"

    @property
    def ended_at(self) -> int:
        if self.ended_by == "exit":
            return max(self.ranks.last_end, self.launcher.last_act)
        return self.clock.horizon if self.ended_by == "horizon" else self.clock.now

    def next_start(self) -> Start | None:
        """None if no monitor or launcher restarts anything."""
        if start := self._start_by_monitor():
            return start
        launch = self.launcher.next_launch(self.ended_at, before=self.scheduler.cancelled_at)
        if launch is None:
            return None
        checkpoint = self._checkpoints.last() or self.start.checkpoint
        return Start(launch, self.distributed.store.leftovers(), checkpoint)

    @cached_property
    def at_end(self) -> WaitGraph:
        """Who waits for whom once the attempt has been run."""
        self.clock.now = max(self.clock.now, self.ended_at)
        return self._wait_graph(None)

    def _start_by_monitor(self) -> Start | None:
        """It starts the whole job afresh, on a new store, and spends none of torchrun's budget."""
        launch = self.start.launch
        if not (self._heartbeats.asks_for_restart and self.ranks.launched.all()):
            return None
        saved = self._checkpoints.last()
        in_vain = 1 if saved else self.start.restarts_in_vain + 1
        is_cancelled = self.scheduler.cancelled_at <= self.ended_at
        if is_cancelled or in_vain > RESTARTS_WITHOUT_PROGRESS or launch.number >= MOST_RESTARTS:
            return None
        starts = np.full_like(launch.starts, self.ended_at)
        again = Launch(launch.number + 1, starts, launch.counts)
        return Start(again, Leftovers(), saved or self.start.checkpoint, in_vain)

    def _wait_graph(self, reporters: Mask | None) -> WaitGraph:
        return wait_graph(self.ranks, self.network, self._gates, self.distributed, reporters)

    @cached_property
    def _gates(self) -> list[Gate]:
        return [place for place in self._waits.places if isinstance(place, Gate)]

    def _compile(self, program: Program, reach: Reach, may_cut_short: bool) -> None:
        scenario, faults, watcher = self.scenario, self.faults, self._watcher
        durations = Durations(scenario, program, watcher)
        lockstep = Lockstep(
            scenario, self.distributed, reach, durations, self._checkpoints, watcher
        )
        shortcuts = Shortcuts(scenario, program, durations, faults, lockstep, watcher)
        compiler = Compiler(
            scenario,
            program,
            self.distributed,
            faults,
            durations,
            self._checkpoints,
            self._heartbeats,
            watcher,
            shortcuts if may_cut_short else None,
        )
        compiler.compile(self.launcher.rendezvous(), self.start.checkpoint)

    def _reach_has_changed(self, ranks: Mask) -> None:
        changed = np.flatnonzero(ranks)
        for channel in self.distributed.channels:
            channel.disturb(changed)
        for gate in self._gates:
            gate.settle()
        self.distributed.watchdog.try_the_store_again()
        self.ranks.hasten_exits()

    def _processes_are_gone(self, ranks: Ints) -> None:
        self.launcher.forget(ranks)
        for gate in self._gates:
            gate.refuse_newcomers()
        for group in self.distributed.groups:
            group.close_now(ranks)
        if self.distributed.store.in_rank_0 and ranks[0] == 0:
            self.distributed.store.close()
        self.launcher.on_exit(ranks)

    def _observe(self) -> None:
        self.at_first_error = self._wait_graph(self.journal.reporters)
