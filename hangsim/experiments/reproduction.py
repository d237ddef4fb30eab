"""The smallest scenario that fails as a diagnosed job did, checked by simulating it."""

import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from hangsim.diagnosis import Run
from hangsim.diagnosis.postmortem import Diagnosis, diagnose
from hangsim.scenarios import RankSet, ScenarioError, load
from hangsim.scenarios.files.writer import to_yaml, without_blanks
from hangsim.scenarios.pytorch.versions import NEWEST
from hangsim.simulator import simulate

from .drafts import Draft, Drafts, Fields, exactly

_MANY_CALLS = 20_000


@dataclass(frozen=True)
class Reproduction:
    """A scenario file that fails as a diagnosed job did, and how closely."""

    yaml: str
    same: list[str]
    """What simulating it gave that the log has too."""
    different: list[str]


def reproduce(diagnosis: Diagnosis, name: str) -> Reproduction | None:
    """The first draft that fails alike, else the nearest. None if none has the symptom."""
    if diagnosis.symptom is None:
        return None
    drafts = Drafts(diagnosis)
    best = None
    for draft, document in _documents(drafts, diagnosis, name):
        try:
            with tempfile.TemporaryDirectory(prefix="hangsim-") as logs:
                run = simulate(load(document), logs=logs)
                replayed = diagnose(logs)
        except ScenarioError:
            continue  # This torch or this backend has no such setting.
        if run.symptom != diagnosis.symptom:
            continue
        same, different = _compared(diagnosis, replayed)
        if best is None or len(different) < len(best.different):
            header = _header(diagnosis, drafts, draft, run, same, different)
            text = to_yaml(document | {"expect": _expectation(diagnosis, run)}, header)
            best = Reproduction(text, same, different)
        if not different:
            break
    return best


def _documents(drafts: Drafts, diagnosis: Diagnosis, name: str) -> Iterator[tuple[Draft, Fields]]:
    for torch in dict.fromkeys((diagnosis.torch, None)):
        for draft in drafts:
            document = {
                "version": 1,
                "name": name,
                "cluster": {"nodes": 1, "ranks_per_node": drafts.ranks} | draft.cluster,
                "stack": {"backend": diagnosis.backend or "nccl", "torch": torch} | draft.stack,
                "timeouts": draft.timeouts,
                "program": draft.program,
                "faults": draft.faults,
            }
            yield draft, without_blanks(document)


def _compared(wanted: Diagnosis, replayed: Diagnosis) -> tuple[list[str], list[str]]:
    same = [str(wanted.symptom)]
    different: list[str] = []
    facts = (
        ("timeout", wanted.timeout_s, replayed.timeout_s),
        ("op", wanted.op, replayed.op),
        ("sequence number", wanted.seq, replayed.seq),
    )
    for label, value, got in facts:
        # gloo logs no sequence number. The draft counts its calls to the one in the dumps.
        if value is None or (
            label == "sequence number" and got is None and wanted.backend == "gloo"
        ):
            continue
        fact = f"{label} {exactly(value) if isinstance(value, float) else value}"
        (same if got == value else different).append(fact)
    return same, different


def _header(
    diagnosis: Diagnosis,
    drafts: Drafts,
    draft: Draft,
    run: Run,
    same: list[str],
    different: list[str],
) -> list[str]:
    """In hangsim's words only: no text of the log's gets into the file."""
    size = f"{diagnosis.world_size:,} or more" if diagnosis.world_size else "an unknown number"
    assumed = [
        draft.assumption[0].upper() + draft.assumption[1:],
        f"{drafts.ranks} ranks are enough. The job had {size}.",
        "Tensors are small, earlier collectives are alike, and all are in the default group.",
        f"torch {diagnosis.torch}, the newest that words the error so."
        if diagnosis.torch
        else f"torch {NEWEST}. Set stack.torch to yours.",
    ]
    if not diagnosis.culprits:
        assumed.append("Which rank is at fault: the log does not tell.")
    elif run.culprits != diagnosis.culprits and run.culprits:
        here, there = RankSet(run.culprits).label, RankSet(diagnosis.culprits).label
        assumed.append(f"What {here} does here, {there} did in the job.")
    if diagnosis.timeout_s is None and run.timeout:
        assumed.append(f"The timeout is {exactly(run.timeout.value_s)}: the log does not give it.")
    lines = [
        *textwrap.wrap(f"Written by hangsim diagnose. {diagnosis.explanation}", 96),
        "",
        "Assumed:",
        *(
            row
            for each in assumed
            for row in textwrap.wrap(f"- {each}", 96, subsequent_indent="  ")
        ),
        "",
        f"Simulating it gives: {', '.join(same)}.",
    ]
    if different:
        lines.append(f"It does not give: {', '.join(different)}.")
    if (diagnosis.seq or 0) > _MANY_CALLS:
        lines.append("On real processes so many calls take long. Lower `times` and `nth` together.")
    return lines


def _expectation(diagnosis: Diagnosis, run: Run) -> Fields:
    return {"symptom": run.symptom, "culprits": run.culprits if diagnosis.culprits else None}
