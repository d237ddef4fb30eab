"""Why a fault never fired."""

import difflib
from collections import Counter
from collections.abc import Iterator

from hangsim.scenarios import RankSet, format_duration

from ..agent.effects import EFFECTS
from ..evidence.process import Process
from ..evidence.reading import Attempt, JobEvidence
from ..protocol.plan import Strike
from ..protocol.record import RING_CALLS
from .experiment import Experiment

_NEVER_CAME = {
    "checkpoint": "It saved nothing to a file with torch.save, distributed checkpoint or "
    "safetensors. For another way, name its function: at=module:function.",
    "dataloader": "It fetched no batch from a DataLoader. For another source, name its function: "
    "at=module:function.",
}
_NO_SUBJECT = {
    "write": "It wrote no checkpoint's file from then on.",
    "tensor": "It passed on no floating-point tensor from then on.",
}


def notes(experiment: Experiment, evidence: JobEvidence, attempts: list[Attempt]) -> Iterator[str]:
    everyone = evidence.processes.values()
    fired = {index for process in everyone for _, index, _ in process.faults.struck}
    fired |= experiment.struck_at_launch
    reasons = {
        index: why for process in everyone for index, why in process.faults.impossible.items()
    }
    for fault, strike in zip(experiment.faults, experiment.strikes, strict=True):
        if strike.index in reasons:
            yield f"'{fault}' could not be done: {reasons[strike.index]}."
        elif strike.index not in fired and attempts[0]:
            aimed = [
                each
                for attempt in attempts
                for rank, each in sorted(attempt.items())
                if rank in (strike.ranks or [rank])
            ]
            if not aimed:
                seen = RankSet(map(experiment.reported, attempts[0])).label
                yield f"'{fault}' never fired: the job has only {seen}."
                continue
            nearest = max(aimed, key=lambda each: _count(evidence, strike, each))
            why = "" if experiment.script else _why(evidence, strike, nearest)
            within = " in one attempt" * (len(attempts) > 1)
            did = f"Rank {experiment.reported(nearest.rank)} did{within}: {_deeds(nearest)}."
            yield f"'{fault}' never fired. {did} {why}".rstrip()


def _why(evidence: JobEvidence, strike: Strike, process: Process) -> str:
    if strike.names_function and (missing := _missing_function(evidence, strike.at or "")):
        return missing
    if _is_partial(process):
        return ""
    count = _count(evidence, strike, process)
    if strike.optimizer_step and count < strike.optimizer_step:
        return f"It took {count} optimizer step{'s' * (count != 1)}."
    if strike.at and not count:
        return _never_came(strike, process)
    if strike.at and count < strike.nth:
        return f"It came to {strike.at} {_times(count)}, and nth is {strike.nth}."
    if not (strike.at or strike.optimizer_step or process.member.torch):
        return "Time starts at init_process_group, which it never called."
    end = process.life.ended or (evidence.stopped[0] if evidence.stopped else None)
    if strike.after_s and end and evidence.origin and end - evidence.origin < strike.after_s:
        return f"It ran for only {format_duration(max(0, end - evidence.origin))} after init."
    if subject := EFFECTS[strike.kind].awaits:
        return _NO_SUBJECT[subject]
    if strike.after_s and EFFECTS[strike.kind].on_main_thread:
        return "It was in a call into torch at that time, and never came back."
    return ""


def _never_came(strike: Strike, process: Process) -> str:
    if strike.group is not None:
        calls = (call for call in process.calls.values() if call.op == strike.at)
        groups = {RankSet(call.group.members).label for call in calls if call.group}
        if groups:
            return f"Its {strike.at} calls were in other groups: {'; '.join(sorted(groups))}."
    if strike.names_function:
        return (
            f"{strike.at} was found, but no call of it was seen in the rank or its workers. One "
            "through a reference that its own module stored, as in a registry, would be missed."
        )
    return _NEVER_CAME.get(strike.at or "", f"It never called {strike.at}.")


def _missing_function(evidence: JobEvidence, target: str) -> str | None:
    """From what the agents wrote as they looked for it."""
    folder = evidence.folder / "targets" / target
    module, _, function = target.partition(":")
    if (folder / "found").exists():
        return None
    if (folder / "names").exists():
        near = difflib.get_close_matches(function, (folder / "names").read_text().split(), n=1)
        return f"{module} has no function {function}." + _hint([f"{module}:{it}" for it in near])
    known = (folder / "modules").read_text().split() if (folder / "modules").exists() else []
    near = sorted((each for each in known if each.endswith(f".{module}")), key=len)
    near = [each for each in near if not each.startswith(("torch.", "_hangsim."))]
    near += [each for each in known if module.endswith(f".{each}")]
    near += difflib.get_close_matches(module, known, n=1, cutoff=0.75)
    return f"No module {module} was imported." + _hint([f"{it}:{function}" for it in near])


def _hint(targets: list[str]) -> str:
    return f" Did you mean at={targets[0]}?" if targets else ""


def _count(evidence: JobEvidence, strike: Strike, process: Process) -> int:
    """How often the rank came to the fault's trigger."""
    if strike.names_function:
        tally = evidence.folder / "counts" / f"{process.stem.name}.{strike.index}"
        return tally.stat().st_size if tally.exists() else 0
    op = {None: "optimizer_step", "rendezvous": "init"}.get(strike.at, strike.at)
    return sum(
        call.op == op and strike.group in (None, call.group and sorted(call.group.members))
        for call in process.calls.values()
    )


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _is_partial(process: Process) -> bool:
    return max(process.calls, default=0) > len(process.calls)


def _deeds(process: Process) -> str:
    counts = Counter(call.label or call.op for call in process.calls.values() if call.op != "stall")
    deeds = ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())
    return (deeds or "nothing") + f" (in its last {RING_CALLS:,} calls)" * _is_partial(process)
