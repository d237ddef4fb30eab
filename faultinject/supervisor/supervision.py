"""Runs a job to its end or its deadline, and leaves nothing of it behind."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from math import inf
from pathlib import Path

from hangsim.diagnosis import render
from hangsim.diagnosis.logfolder import LogFolder
from hangsim.scenarios.pytorch.launchers import SCHEDULER

from .. import host
from ..agent.effects import EFFECTS
from ..evidence.clock import RunClock
from ..evidence.process import read_worker_dump
from ..evidence.progress import steps_kept
from ..evidence.reading import JobEvidence
from ..evidence.stacks import is_whole, parse_dump
from ..keeper.process import Spawn
from ..protocol import clock as shared_clock
from ..protocol.plan import PLAN_VARIABLE, Plan
from ..protocol.profile import answer_questions
from ..protocol.record import JournalWriter
from ..report import ObservedRun, build_run
from ..report.experiment import Script
from . import backends, fakegpus, fastforward, rundir
from .job import JobSpec
from .keepers import KeeperClient
from .launchers import LaunchSite, Order, reserved_port, terminate
from .planning import make_plan

_POLL_S = 0.01
#: A job this short is looked at more often as it ends, since a poll is much of its length.
_BRIEF_S = 0.5
#: How long a scenario's ranks may take to import torch.
_START_UP_S = 600.0
#: How long every rank must have been idle before that counts as a deadlock.
_SETTLING_S = 1.0
#: How long TCP may take to notice that a partition has healed.
_RETRANSMISSION_S = 10.0
_STACKS_S = 2.0
#: A rank takes at least half a second to go round its ring of calls.
_READING_S = 0.1
#: With no deadline, how long ranks may outlive the command that started them.
_ORPHANS_S = 10.0
_STARTUP = Path(__file__).parents[1] / "agent" / "startup"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been seen by then."""

    def __init__(self, run: ObservedRun) -> None:
        super().__init__()
        self.run = run


def observe(job: JobSpec) -> tuple[ObservedRun, JobEvidence]:
    host.require_linux()
    if job.logs:
        rundir.check_logs(job.logs, job.run_dir)
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(_scratch(job.scratch_in))
        folder = stack.enter_context(rundir.join(job.run_dir)) if job.run_dir else scratch / "run"
        env = {**os.environ, **job.env}
        env |= fastforward.variables(job, env)
        plan, notes = make_plan(job, env, folder, secrets.token_hex(4), scratch)
        experiment = job.experiment(notes)
        supervisor = _Supervisor(job, plan)
        with contextlib.closing(KeeperClient(env, job.preload)) as keeper:
            if job.logs:
                LogFolder(job.logs).clear()
            supervisor.launch(keeper, env, scratch, stack.enter_context(reserved_port()))
            supervisor.watch(keeper)
        supervisor.await_other_nodes()
        supervisor.evidence.conclude()
        if job.survey:
            supervisor.evidence.steps_kept = steps_kept(supervisor.evidence.attempts())
        if job.logs:
            notes += rundir.save_logs(supervisor.evidence, job.logs, experiment.reported)
            experiment = job.experiment(notes)
        fakegpus.raise_refusal(plan)
        run = build_run(
            experiment, supervisor.evidence, supervisor.launched, time.monotonic() - began
        )
    if supervisor.was_interrupted:
        raise Interrupted(run)
    return run, supervisor.evidence


class _Supervisor:
    """Stands where a scheduler would: it starts a job, and decides when to stop waiting for it."""

    def __init__(self, job: JobSpec, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        plan.path("ranks", "any")
        self._journal = plan.path("hosts", f"{plan.host}-supervisor.jsonl")
        if plan.clock:
            shared_clock.create(Path(plan.clock))
        self._clock = shared_clock.JobClock(plan.clock)
        self._consent = fastforward.ClockConsent(self._clock)
        self.evidence = JobEvidence(Path(plan.run_dir), self._clock)
        self.launched = time.time()
        self.was_interrupted = False
        self._spawns: list[Spawn] = []
        self._pids: list[int] = []
        self._calls_read = self._latest_call_s = 0.0
        self._calls_made, self._silent_since = 0, self.launched
        self._errors_seen: set[object] = set()
        self._signalled: dict[int, float] = {}

    def launch(self, keeper: KeeperClient, env: dict[str, str], scratch: Path, port: int) -> None:
        for name, content in self._job.files.items():
            self._plan.path(name).write_bytes(content)
        self._plan.save(path := scratch / "plan.json")
        search = [os.fspath(_STARTUP), *filter(None, [env.get("PYTHONPATH")])]
        env = {name: value for name, value in env.items() if not name.startswith("HANGSIM_")}
        env |= {PLAN_VARIABLE: os.fspath(path), "PYTHONPATH": os.pathsep.join(search)}
        if self._plan.clock:
            env[shared_clock.CLOCK_VARIABLE] = self._plan.clock
        if self._plan.private_network:
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with open(os.devnull, "w") as nowhere:
            keeper.begin(path, *(self._job.output or (nowhere.fileno(),) * 2))
        self.launched = time.time()
        cwd = os.fspath(scratch) if self._job.script else os.getcwd()
        site = LaunchSite(env, cwd, port, scratch, is_warm=bool(self._job.preload))
        self._spawns = self._job.launcher.spawns(site)
        self._spawn(keeper)

    def watch(self, keeper: KeeperClient) -> None:
        try:
            while not self._is_over() or self._requeue(keeper):
                if reason := self._reason_to_stop():
                    self._stop(keeper, reason)
                    return
                self._react(keeper)
                is_ending = any(each.ended for each in self.evidence.spawned.values())
                is_brief = is_ending and time.time() < self.launched + _BRIEF_S
                rest = self._consent.give if self._plan.clock else time.sleep
                rest(_POLL_S / 5 if is_brief else _POLL_S)
        except KeyboardInterrupt:
            self.was_interrupted = True
            self._stop(keeper, "interrupt")

    def await_other_nodes(self) -> None:
        """Each node reports on the whole job, so it waits for the rest of it."""
        with contextlib.suppress(KeyboardInterrupt):
            while self._job.run_dir and not self.was_interrupted:
                self.evidence.poll()
                if {host for host, _ in self.evidence.spawned} <= self.evidence.closed:
                    return
                stopped = self.evidence.stopped
                if stopped and time.time() > stopped[0] + 5 * _STACKS_S:
                    return
                if not stopped and self._reason_to_stop():
                    self._record("stopped", reason="deadline")
                time.sleep(_POLL_S)

    def _spawn(self, keeper: KeeperClient) -> None:
        self._pids += [keeper.ask("spawn", **vars(each))["pid"] for each in self._spawns]

    def _requeue(self, keeper: KeeperClient) -> bool:
        scheduler = self._job.scheduler
        if is_due := bool(scheduler and scheduler.requeues(self.evidence)):
            self._spawn(keeper)
            self.evidence.poll()
        return is_due

    def _is_over(self) -> bool:
        self.evidence.poll()
        name = self._plan.host
        mine = [self.evidence.spawned.get((name, pid)) for pid in self._pids]
        ends = [each.ended for each in mine if each and each.ended]
        if len(ends) < len(mine):
            return False
        has_orphans = any(process.python.host == name for process in self.evidence.living)
        is_patient = self._job.deadline_s is not None or not self._clock.is_past(
            max(ends) + _ORPHANS_S
        )
        if has_orphans and not is_patient and not self.evidence.stopped:
            self._record("stopped", reason="orphans")
        return not has_orphans

    def _reason_to_stop(self) -> str | None:
        job, is_past = self._job, self._clock.is_past
        if self.evidence.stopped:
            return self.evidence.stopped[1]
        if job.deadline_s is not None and is_past(self.launched + job.deadline_s):
            return "deadline"
        if job.real_deadline_s is not None and time.time() > self.launched + job.real_deadline_s:
            return "real deadline"
        if job.scheduler:
            return job.scheduler.reason_to_stop(self.evidence)
        if job.script is None:
            return "silence" if job.fast_forward and self._is_silent() else None
        if self.evidence.origin is None:
            has_failed = any(each.ended for each in self.evidence.spawned.values())
            return "start-up" if has_failed or is_past(self.launched + _START_UP_S) else None
        if self._is_past_horizon(job.script):
            return "horizon"
        return "deadlock" if job.script.time_limit_s is None and self._is_deadlocked() else None

    def _is_silent(self) -> bool:
        if (calls_made := self._clock.words[shared_clock.Word.CALLS]) != self._calls_made:
            self._calls_made, self._silent_since = calls_made, self._clock.time()
        due = self._silent_since + fastforward.LONGEST_SILENCE_S
        return self._job.deadline_s is None and self._clock.is_past(due)

    def _is_past_horizon(self, script: Script) -> bool:
        if script.horizon_s is not None:
            return self._has_reached(script.horizon_s)
        if self._has_reached(self._latest_call_s + script.patience_s):
            self.evidence.read_calls()
            calls = (
                call for each in self.evidence.processes.values() for call in each.calls.values()
            )
            self._latest_call_s = self._now_s(max((call.began for call in calls), default=0.0))
        return self._has_reached(self._latest_call_s + script.patience_s)

    def _is_deadlocked(self) -> bool:
        """Only a scenario's ranks are known to have no threads and no timers of their own."""
        everyone = self.evidence.processes.values()
        if len(everyone) < len(self._pids):
            return False  # The first node to start sets the clock going, ahead of the others.
        if self._job.launcher.countdown(self.evidence) or self._awaits_restart():
            return False
        latest = max(process.life.ended or 0.0 for process in everyone)
        if any(EFFECTS[strike.kind].slows_transfers for strike in self._job.strikes):
            return False
        for process in self.evidence.living:
            healed = [
                until + _RETRANSMISSION_S for _, until, _ in process.faults.severed if until < inf
            ]
            latest = max(latest, *healed, process.faults.deferred_until)
            # NCCL's own threads need no GIL to end a rank.
            held = process.faults.gil_held if self._job.backend == "gloo" else []
            for_good = [since for since, until in process.faults.frozen + held if until == inf]
            since = process.life.idle_since or next(iter(for_good), None)
            if since is None or process.life.signals:
                return False
            latest = max(latest, since)
        return bool(self.evidence.living) and self._clock.is_past(latest + _SETTLING_S)

    def _awaits_restart(self) -> bool:
        """Whether a torchrun whose worker has failed has yet to start the next, or to give up."""
        everyone = sorted(self.evidence.processes.values(), key=lambda each: each.life.started)
        for process in {each.rank: each for each in everyone}.values():
            agent = self.evidence.spawned.get((process.python.host, process.python.parent))
            if process.life.exit_code and agent and agent.ended is None:
                return True
        return False

    def _react(self, keeper: KeeperClient) -> None:
        if self._plan.clock and self._plan.gpus:
            fastforward.refuse_real_nccl(self._job, self.evidence)
        if self._plan.profile and not self._job.script:
            resolve = functools.partial(backends.script_profile, self._job.torch)
            answer_questions(self._plan.questions, resolve)
        orders = self._job.launcher.react(self.evidence)
        countdown = self._job.launcher.countdown(self.evidence)
        if orders and countdown and self._clock.is_past(countdown.due):
            self._record("cancelled", message=countdown.message)
        script = self._job.script
        if script and script.time_limit_s and self._has_reached(script.time_limit_s):
            orders += self._enforce_time_limit()
        # A culprit may move on, or be ended by its launcher, soon after the first error.
        erring = {key for key, process in self.evidence.processes.items() if process.errors}
        if erring - self._errors_seen:
            self._errors_seen |= set(self.evidence.processes)
            keeper.ask("stacks", by_force=False)
            self.evidence.read_calls()
        if self._job.is_recorded and time.monotonic() > self._calls_read + _READING_S:
            self._calls_read = time.monotonic()
            self.evidence.read_calls()
        for pid, number in orders:
            keeper.ask("signal", pid=pid, signal=number)

    def _enforce_time_limit(self) -> list[Order]:
        orders: list[Order] = []
        if not self._signalled:
            message = render("time_limit", self._job.torch, host="localhost", time="its limit")
            self._record("cancelled", message=message)
            if SCHEDULER.continues_first:
                # It reaches every process of the job, and so the ranks behind an agent too.
                pids = (process.python.pid for process in self.evidence.living)
                orders += [(pid, signal.SIGCONT) for pid in pids if pid not in self._pids]
        living = [each for each in self.evidence.spawned.values() if each.ended is None]
        return orders + terminate(living, self._signalled, SCHEDULER, self._clock)

    def _stop(self, keeper: KeeperClient, reason: str) -> None:
        """Takes the evidence of a job that has not ended."""
        self._consent.withdraw()
        self._record("stopped", reason=reason)
        self._take_threads(keeper)
        self.evidence.poll()
        dump_of = self.evidence.dump_of
        earlier = [(each, len(dump_of(each))) for each in self.evidence.living]
        workers = keeper.ask("stacks", by_force=True).get("workers", ())
        patience = time.monotonic() + _STACKS_S
        while time.monotonic() < patience and not (
            all(is_whole(read_worker_dump(Path(each))) for each in workers)
            and all(
                is_whole(parse_dump(dump_of(each)[start:], each.python.main_thread))
                for each, start in earlier
            )
        ):
            time.sleep(_POLL_S)
        time.sleep(2 * _POLL_S)  # An import has a `<module>` too, with more frames to come.

    def _take_threads(self, keeper: KeeperClient) -> None:
        """Has each rank that can answer say where its other threads are."""
        self.evidence.poll()
        now = self._clock.time()
        asked = [
            (each, each.threads)
            for each in self.evidence.living
            if each.python.host == self._plan.host and not each.faults.stops_python(now)
        ]
        keeper.ask("read_clock")
        patience = time.monotonic() + _STACKS_S
        while time.monotonic() < patience and any(
            each.threads is earlier and not each.life.ended for each, earlier in asked
        ):
            time.sleep(_POLL_S / 5)
            self.evidence.poll()

    def _has_reached(self, run_time_s: float) -> bool:
        now = self._clock.time()
        left_s = (run_time_s - self._now_s(now)) * self._scale
        return left_s <= 0 or self._clock.is_past(now + left_s)

    @property
    def _scale(self) -> float:
        return self._job.script.time_scale if self._job.script else 1.0

    def _now_s(self, at: float) -> float:
        return RunClock.of(self.evidence, self._scale, self._clock.time()).at(at)

    def _record(self, event: str, **fields: str) -> None:
        with contextlib.closing(JournalWriter(self._journal, self._clock.time)) as journal:
            journal.write(event, host=self._plan.host, **fields)


@contextlib.contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    """A folder whose path is short enough for a socket, and that no private /dev/shm hides."""
    usual = os.fspath(parent or tempfile.gettempdir())
    is_fit = len(usual) < 70 and not usual.startswith("/dev/shm")
    folder = tempfile.mkdtemp(prefix="hangsim-", dir=usual if is_fit else "/tmp")
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
