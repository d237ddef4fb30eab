"""Who waited for whom at one moment, worked out from the ranks' calls.

A rank in a call waits for those members that have not made theirs.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import inf

from hangsim.diagnosis import SUPERVISED, Vote, Wait, WaitGraph
from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import RankSet, Timeout
from hangsim.scenarios.faults import StorageStall

from ..evidence.calls import RecordedCall
from ..evidence.clock import RunClock
from ..evidence.ledger import TRANSFERS, Ledger, described, is_nccl, lane, leader
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..evidence.stacks import users_frame
from ..protocol.record import State
from .causes import CAUSAL_SLACK_S, Cause, has_failed_by_itself, surrenders
from .experiment import Experiment
from .places import activity, awaits_worker, error_place, is_importing, place, stack

_OVERRUN = re.compile(r"Timeout\(ms\)=(\d+)\) ran for (\d+) milliseconds")
_USES_THE_STORE = ("init", "new_group", "store_get", "store_set", "store_check")
#: A rank that made a call this recently is taken to be getting somewhere.
_RECENT_S = 1.0


class Moment:
    """An attempt as it stood at one time: at its first error, or with none at its end."""

    def __init__(
        self,
        experiment: Experiment,
        attempt: Attempt,
        clock: RunClock,
        at: float,
        cause: Cause | None = None,
    ) -> None:
        self._experiment = experiment
        self._scripted = experiment.script is not None
        self._attempt = attempt
        self._clock = clock
        self._cause = cause
        given_up = surrenders(attempt)
        self._gave_up = {rank for rank, time in given_up.items() if time <= at + CAUSAL_SLACK_S}
        # An end is noticed by polling, and the others may have felt it by then.
        last_waited = min(given_up.values(), default=inf) - CAUSAL_SLACK_S / 5
        self._at = min(at, self._expiry() or at, last_waited if self._gave_up else at)
        self._ledger = Ledger(attempt, self._at)
        #: The ranks that were on their way to init, and not yet overdue.
        self.starting = RankSet(() if self._scripted or cause else self._starting())

    def graph(self) -> WaitGraph:
        at, attempt = self._at, self._attempt
        blocked = {rank: list(self._blocking_calls(process)) for rank, process in attempt.items()}
        living = {rank for rank, process in attempt.items() if not self._is_gone(process)}
        working = {rank for rank in living if self._is_getting_somewhere(attempt[rank])}
        working |= set(self.starting)
        waits = []
        mismatched: dict[int, str] = {}
        for rank, calls in blocked.items():
            for call in calls:
                awaited = self._awaited(rank, call)
                # With no error to explain, a wait that is just part of a running job is left out.
                if self._cause or self._gave_up or rank not in working or not awaited <= working:
                    waits.append(self._wait(rank, call, awaited))
                    mismatched |= self._odd_ones_out(call)
        waiting = {rank for rank in living if blocked[rank]}
        return WaitGraph(
            at_s=self._clock.at(at),
            waits=_merged(waits),
            reporters=self._reported(self._gave_up or self._reporters(blocked)),
            failed=self._reported(r for r in attempt if self._has_failed(attempt[r])),
            mismatched=self._reported(mismatched),
            stalled=self._reported(living - working - waiting),
            working=self._reported(working),
            states=self._states(mismatched),
        )

    def timeout(self) -> Timeout | None:
        """The one whose expiry was the first error."""
        cause = self._cause
        if not (cause and cause.process and cause.error.symptom.endswith("_timeout")):
            return None
        if cause.error.symptom == "heartbeat_timeout":
            return self._named("heartbeat", 0)
        if cause.error.symptom != "collective_timeout":
            return self._named("rendezvous" if cause.process.member.stands_for else "store", 0)
        call = next(self._blocking_calls(cause.process), None)
        return self._timeout_of(cause.process, call) if call else None

    def _reporters(self, blocked: dict[int, list[RecordedCall]]) -> set[int]:
        """Ranks that were cut off together are in the same plight, whichever says so first."""
        first = self._cause.process if self._cause else None
        reporters = {rank for rank, process in self._attempt.items() if process is first}
        cut_off = {
            rank
            for rank, calls in blocked.items()
            for call in calls
            if self._attempt[rank].faults.is_severed(self._at, from_store=False, since=call.began)
        }
        return reporters | cut_off if reporters & cut_off else reporters

    def _expiry(self) -> float | None:
        """A timeout may be reported only when the late rank has come at last."""
        if self._cause and "waiting for clients" in self._cause.error.message:
            return self._cause.error.time - CAUSAL_SLACK_S
        overrun = _OVERRUN.search(self._cause.error.message) if self._cause else None
        if not (self._cause and overrun):
            return None
        return self._cause.error.time - (int(overrun[2]) - int(overrun[1])) / 1000

    def _blocking_calls(self, process: Process) -> Iterator[RecordedCall]:
        """The oldest unfinished call in each group, unless the rank is busy with something else."""
        if self._is_gone(process) and not any(e.time >= self._at for e in process.errors):
            return
        if process.faults.is_frozen(self._at):
            return
        calls = [call for call in process.calls.values() if call.is_open(self._at)]
        is_busy = any(call.op in ("stall", "work") and call.state != State.FAILED for call in calls)
        # Only NCCL's watchdog minds a collective that its rank is not waiting for.
        if is_busy and not (self._cause and self._cause.process is process):
            return
        seen: set[object] = set()
        for call in calls:
            if seen and call.state == State.UNSTARTED:
                continue  # It stands behind the others on the GPU.
            queue = lane(call) if call.group else call.op
            if queue not in seen and self._is_waited_for(process, call, is_last=call is calls[-1]):
                seen.add(queue)
                yield call

    def _is_waited_for(self, process: Process, call: RecordedCall, is_last: bool) -> bool:
        if call.state == State.FAILED:
            return call.ended is not None and call.ended >= self._at - CAUSAL_SLACK_S
        if call.state == State.QUEUED:
            return is_last or bool(self._ledger.missing(process.rank, call))
        if call.state == State.PENDING and call.op in TRANSFERS:
            return is_nccl(call)
        if call.group is None:
            return call.op.startswith("store_")
        return process.rank in call.group.members

    def _awaited(self, rank: int, call: RecordedCall) -> set[int]:
        attempt = self._attempt
        said = {error.symptom for error in attempt[rank].errors if error.call == call.number}
        from_store = (
            call.op in _USES_THE_STORE or self._fetches_id(rank, call) or "store_lost" in said
        )
        if attempt[rank].faults.is_severed(self._at, from_store=from_store):
            return set()
        if call.state == State.UNSTARTED:
            return set()
        if from_store and (hosts := self._silent_store_hosts() - {rank}):
            return hosts
        if call.group is None:
            return self._setters(rank, call)
        missing = self._ledger.missing(rank, call)
        gone = {each for each in missing if each in attempt and self._has_hung_up(attempt[each])}
        if gone and self._cause and self._cause.error.symptom in SUPERVISED.echoes:
            # The rest are merely a moment behind, and so are those that then failed as well.
            later = {each for each in gone if any(e.time > self._at for e in attempt[each].errors)}
            return gone - later or gone
        if not missing and attempt[rank].faults.is_severed(
            self._at, from_store=False, since=call.began
        ):
            return set()
        if self._fetches_id(rank, call) and leader(rank, call) in missing:
            return {leader(rank, call)}
        if call.op in ("broadcast", "scatter") and call.peer in missing:
            return {call.peer}
        others = {call.peer} if call.op in TRANSFERS else set(call.group.members) - {rank}
        return missing or {
            each for each in others if each is not None and self._is_mute(each, call)
        }

    def _is_mute(self, rank: int, call: RecordedCall) -> bool:
        """The rank has made the call, but cannot play its part in it."""
        if (process := self._attempt.get(rank)) is None:
            return True
        from_store = call.op in _USES_THE_STORE or (is_nccl(call) and call.sequence == 1)
        return (
            process.faults.is_frozen(self._at)
            or process.faults.is_severed(self._at, from_store=from_store, since=call.began)
            or (self._is_gone(process) and process.fate != "completed")
        )

    def _silent_store_hosts(self) -> set[int]:
        return {
            rank
            for rank, process in self._attempt.items()
            if process.member.hosts_store
            and (
                process.faults.is_frozen(self._at)
                or process.faults.is_severed(self._at, from_store=False)
                or self._has_hung_up(process)
            )
        }

    def _setters(self, rank: int, call: RecordedCall) -> set[int]:
        """Those that a call to the store waits for, as far as anyone can know."""
        if call.op != "store_get":
            return set()
        if self._experiment.script:
            return set(self._experiment.script.setters.get(call.key, ())) - {rank}
        callers: dict[str, set[int]] = defaultdict(set)
        for other, process in self._attempt.items():
            for each in process.calls.values():
                if each.key == call.key:
                    callers[each.op].add(other)
        return callers["store_set"] - {rank} or set(self._attempt) - callers["store_get"]

    def _odd_ones_out(self, call: RecordedCall) -> dict[int, str]:
        """The minority among the members' calls at this sequence number, and what each did."""
        if not call.is_collective or call.op in TRANSFERS:
            return {}
        latest = self._at + CAUSAL_SLACK_S
        made = {
            r: each for r, each in self._ledger.counterparts(call).items() if each.began <= latest
        }
        # A description spells out a call's signature, so calls that differ read differently.
        called = {rank: described(each) for rank, each in made.items()}
        vote = Vote.of(called.values())
        return {
            rank: f"called {own} where others called {vote.rival_of(own)}"
            for rank, own in called.items()
            if own in vote.minority
        }

    def _wait(self, rank: int, call: RecordedCall, awaited: set[int]) -> Wait:
        what: str | None = None
        unguarded: str | None = None
        timeout = self._timeout_of(self._attempt[rank], call)
        if call.op == "store_get":
            what = f"key {call.key!r}"
        elif call.op == "store_set":
            what = "store"
        elif call.op == "store_check":
            what, timeout, unguarded = "store", None, reason("monitor_needs_store")
        elif self._fetches_id(rank, call) and awaited == {leader(rank, call)}:
            what, timeout = "NCCL id", self._named("store", 0)
        elif is_nccl(call) and call.state == State.INSIDE:
            timeout = None
            unguarded = "NCCL builds communicators and links where the watchdog does not look"
        if not awaited and what is None:
            what = "stream" if call.state == State.UNSTARTED else "network"
            what = "store" if call.op in _USES_THE_STORE else what
        is_default = call.group is None or call.group.name is None
        return Wait(
            ranks=self._reported([rank]),
            on=self._reported(awaited),
            where="init" if call.op == "init" else call.label or call.op,
            what=what,
            group=None if is_default or call.group is None else call.group.name,
            since_s=self._clock.at(call.began),
            timeout=timeout,
            unguarded=unguarded,
        )

    def _fetches_id(self, rank: int, call: RecordedCall) -> bool:
        is_first = is_nccl(call) and call.sequence == 1 and leader(rank, call) != rank
        is_lazy = not self._attempt[rank].member.is_eager
        return is_first and call.state in (State.INSIDE, State.FAILED) and is_lazy

    def _timeout_of(self, process: Process, call: RecordedCall) -> Timeout | None:
        if call.group is None or not call.is_collective:
            return self._named("store", 0)
        is_default = call.group.key.endswith(" 0")
        name = "process_group" if is_default else call.group.name or f"group {call.group.members}"
        if call.op == "monitored_barrier":
            limits = (each.history.limits.get(call.number, 0) for each in self._attempt.values())
            # The group's own method passes no limit, which leaves the group's in force.
            if (limit_s := max(limits)) > 0:
                return self._named(call.op, limit_s)
        timeout_s = call.group.timeout_s(call.began)
        if 0 < process.history.limits.get(call.number, timeout_s) < timeout_s:
            return self._named("wait", process.history.limits[call.number])
        return self._named(name, timeout_s)

    def _named(self, name: str, real_s: float) -> Timeout | None:
        if self._experiment.script:
            return self._experiment.script.timeout(name, real_s)
        if not real_s:
            return None
        source = (
            "capped by hangsim"
            if real_s == self._experiment.cap_s
            else "the script's, or the default"
        )
        return Timeout(name, real_s, source)

    def _has_failed(self, process: Process) -> bool:
        return process.rank not in self._gave_up and has_failed_by_itself(process, self._at)

    def _is_gone(self, process: Process) -> bool:
        return process.life.ended is not None and process.life.ended <= self._at

    def _has_hung_up(self, process: Process) -> bool:
        closes = [call.began for call in process.calls.values() if call.op == "destroy"]
        closes += filter(None, (process.life.quit, process.life.leaving, process.life.ended))
        return min(closes, default=float("inf")) <= self._at + CAUSAL_SLACK_S / 10

    def _starting(self) -> Iterator[int]:
        """Until some rank has come to init, nothing shows how long that should take."""
        early, arrivals = [], []
        for process in self._attempt.values():
            calls = [call for call in process.calls.values() if call.began <= self._at]
            if process.member.torch and calls:
                arrivals.append(next((c for c in calls if c.op == "init"), calls[0]).began)
            elif not any(call.is_open(self._at) for call in calls):
                early.append(process)
        first = min(arrivals, default=inf)
        for process in early:
            # Imports take longer on one rank than on another, so they get as long again.
            spare_s = first - process.life.started if is_importing(process, self._at) else 0
            is_held = self._is_gone(process) or process.faults.is_frozen(self._at)
            if not is_held and self._at < first + max(_RECENT_S, spare_s):
                yield process.rank

    def _is_getting_somewhere(self, process: Process) -> bool:
        calls = [call for call in process.calls.values() if call.began <= self._at]
        doing = {call.op for call in calls if call.is_open(self._at) and call.state != State.FAILED}
        if "stall" in doing or process.faults.is_frozen(self._at):
            return False
        if "work" in doing:
            return True
        # A job with long steps is given twice its longest, once it has shown a rhythm.
        gaps = [after.began - before.began for before, after in pairwise(calls[-50:])]
        recent_s = max(_RECENT_S, 2 * max(gaps)) if len(gaps) >= 10 else _RECENT_S
        latest = max([call.began for call in calls[-1:]], default=process.life.started)
        if calls and not doing and calls[-1].state != State.FAILED:
            # It is between two calls, of which the first may have been a long one.
            latest = max(latest, calls[-1].ended or 0)
        return self._at - latest < recent_s and process.life.idle_since is None

    def _states(self, mismatched: dict[int, str]) -> list[tuple[RankSet, str]]:
        alike: dict[str, list[int]] = defaultdict(list)
        for rank, process in self._attempt.items():
            state = self._state(process)
            if rank in mismatched and not self._has_failed(process):
                state = f"{mismatched[rank]}, and {state}"
            alike[state].append(rank)
        return [(self._reported(ranks), text) for text, ranks in alike.items()]

    def _state(self, process: Process) -> str:
        where = place(process, self._at, self._scripted)
        within = f" in {where}" if where else ""
        if self._has_failed(process):
            if process.errors:
                where = error_place(process, process.errors[0], self._scripted)
                return f"failed with {process.errors[0].symptom}" + (
                    f" in {where}" if where else ""
                )
            where = place(process, min(self._at, process.life.ended or inf), self._scripted)
            return process.ending + (f" in {where}" if where else "")
        if process.fate == "completed" and self._has_hung_up(process):
            return "had finished"
        if process.faults.is_frozen(self._at):
            return f"was frozen{within}"
        if process.faults.is_severed(self._at, from_store=True):
            return f"was cut off{within}"
        call = activity(process, self._at)
        if awaits_worker(process, self._at):
            return f"was waiting for a DataLoader worker{within}"
        if self._is_stuck_in_write(process):
            frame = users_frame(stack(process, self._at), process.python.folders)
            line = f", and was at {frame.place}" if frame and not self._scripted else ""
            return f"had the write of a checkpoint held up{line}"
        if call and call.op == "stall":
            return f"was held up before {where}" if call.label else f"was held up{within}"
        return f"was in {where}" if where else "had not come to init"

    def _is_stuck_in_write(self, process: Process) -> bool:
        struck = (self._experiment.faults[index] for _, index, _ in process.faults.struck)
        return any(isinstance(each, StorageStall) for each in struck) and any(
            (call.op, call.label) == ("stall", "checkpoint") and call.is_open(self._at)
            for call in process.calls.values()
        )

    def _reported(self, ranks: Iterable[int]) -> RankSet:
        return RankSet(map(self._experiment.reported, ranks))


def _merged(waits: Iterable[Wait]) -> list[Wait]:
    alike: dict[object, list[Wait]] = defaultdict(list)
    for wait in waits:
        alike[wait.on, wait.where, wait.what, wait.group, wait.unguarded].append(wait)
    return [
        min(same, key=lambda wait: wait.since_s).model_copy(
            update={"ranks": RankSet.union(wait.ranks for wait in same)}
        )
        for same in alike.values()
    ]
