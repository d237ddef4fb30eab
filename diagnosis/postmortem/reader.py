"""From paths to a Diagnosis."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import get_args

from hangsim.scenarios import RankSet, ScenarioError
from hangsim.scenarios.errors import quoted
from hangsim.scenarios.ranks import MAX_RANKS

from ..causality import LOGGED, WAITING
from .blame.culprits import verdict_of
from .dumps import comparison, loading
from .dumps.groups import Divergence
from .logs.sightings import Sighting
from .logs.transcript import MOST_SIGHTINGS, Transcript
from .reconstruction.attempts import Attempts
from .reconstruction.calls import LoggedCalls
from .reconstruction.failure import first_failure
from .reconstruction.inquiry import Inquiry
from .reconstruction.roster import Roster
from .reconstruction.stalls import last_words
from .result import Confidence, Diagnosis, Verdict
from .sources import InputFile, Unreadable, find, unzipped
from .wording.hosts import hosts_of
from .wording.remedies import next_steps
from .wording.summary import summarise

InputPath = str | os.PathLike[str]
Progress = Callable[[float], None]


def diagnose(
    paths: InputPath | Iterable[InputPath],
    *,
    world_size: int | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Finds the first failure in a job's logs and Flight Recorder dumps, and who caused it.

    A path is a file, a folder, or `-` for standard input. `progress` is told the share that has
    been read, from 0 to 1. Bad input raises ScenarioError.
    """
    if world_size is not None and not (isinstance(world_size, int) and 0 < world_size <= MAX_RANKS):
        raise ScenarioError(
            f"--world-size {quoted(world_size)}: give the job's ranks in all, 1 to {MAX_RANKS:,}."
        )
    notes: list[str] = []
    sources = find([paths] if isinstance(paths, str | os.PathLike) else paths)
    with contextlib.ExitStack() as archives:
        sources = [file for source in sources for file in unzipped(source, archives, notes)]
        transcript, recorded = _read(sources, notes, progress)
    attempts = Attempts(transcript, notes)
    sightings = attempts.first
    dumped = comparison.world_of(recorded) if recorded else RankSet()
    if world_size is not None and len(dumped) > world_size:
        raise ScenarioError(
            f"--world-size {world_size}: the dumps show rank {dumped.last}. "
            f"Give {len(dumped)} or more, or leave it out."
        )
    transcript.stated_world_size = max(transcript.stated_world_size, len(dumped))
    roster = Roster(transcript, sightings, world_size)
    inquiry = _inquiry(transcript, sightings, roster)
    diagnosis, verdict = _from_logs(transcript, inquiry)
    if attempts.are_guessed and verdict and verdict.cause == "absent":
        verdict = replace(verdict, confidence="low")
    victims = inquiry.waiting if inquiry else RankSet()
    if recorded and (divergence := comparison.compare(recorded, roster.world | dumped, victims)):
        diagnosis, verdict = _with_dumps(diagnosis, verdict, divergence, recorded)
    elif recorded:
        notes.append("The dumps agree with each other, and show no call that is still pending.")
    if transcript.skimmed:
        notes.append("An error is repeated for megabytes. Not every repeat was read.")
    if inquiry and verdict:
        diagnosis = diagnosis.model_copy(update={"hosts": hosts_of(inquiry, verdict.culprits)})
    diagnosis = _concluded(diagnosis, verdict, roster, notes + roster.notes)
    if diagnosis.symptom and attempts.later_failure:
        evidence = [*diagnosis.evidence, attempts.later_failure]
        diagnosis = diagnosis.model_copy(update={"evidence": evidence})
    return diagnosis


def _read(
    sources: list[InputFile], notes: list[str], progress: Progress | None
) -> tuple[Transcript, list[loading.Dump]]:
    transcript, recorded = Transcript(), {}
    total = sum(source.size_bytes for source in sources)
    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        if progress and total:
            progress(min(1.0, done / total))

    skipped: list[str] = []
    for source in sources:
        try:
            chunks = source.chunks(count, notes)
            start = next(chunks, b"")
            content = itertools.chain([start], chunks)
            if loading.is_dump(start):
                dump = loading.read(source, content)
                recorded[dump.rank] = dump
            else:
                transcript.read(source.name, source.rank, content)
        except Unreadable as error:
            if source.named or len(skipped) + 1 == len(sources):
                raise
            skipped.append(str(error))
    if skipped:
        more = f" So were {len(skipped) - 1} more files." * (len(skipped) > 1)
        notes.append(f"Skipped {skipped[0].rpartition('. ')[0]}.{more}")
    return transcript, list(recorded.values())


def _inquiry(transcript: Transcript, sightings: list[Sighting], roster: Roster) -> Inquiry | None:
    failure = first_failure(sightings)
    if failure is None:
        return None
    return Inquiry(failure, sightings, roster, LoggedCalls(sightings, failure), transcript.skimmed)


def _from_logs(transcript: Transcript, inquiry: Inquiry | None) -> tuple[Diagnosis, Verdict | None]:
    if inquiry is None:
        evidence = last_words(transcript)
        explanation = "No failure shows in this input"
        if evidence:
            explanation = (
                f"No error that hangsim knows shows, but a log ends in {evidence[0].shows}"
            )
        return Diagnosis(symptom=None, explanation=explanation, evidence=evidence), None
    verdict = verdict_of(inquiry)
    if transcript.overflowed and inquiry.failure.symptom in WAITING:
        verdict = Verdict(f"only the first {MOST_SIGHTINGS:,} messages were kept.")
    return summarise(inquiry), verdict


def _with_dumps(
    diagnosis: Diagnosis,
    verdict: Verdict | None,
    divergence: Divergence,
    recorded: list[loading.Dump],
) -> tuple[Diagnosis, Verdict | None]:
    """The logs say what failed first. For a wait, the surer of the two says who was awaited."""
    entry, timed_out = divergence.entry, divergence.symptom == "collective_timeout"
    if diagnosis.symptom is None:
        backend = next((d.backend for d in recorded if d.backend in ("nccl", "gloo")), None)
        fields = {"symptom": divergence.symptom, "explanation": divergence.what, "backend": backend}
        facts = {
            "op": entry.op,
            "seq": entry.seq,
            "timeout_s": entry.timeout_s if timed_out else None,
        }
        return Diagnosis.model_validate(fields | facts), divergence.verdict
    if diagnosis.symptom not in ("collective_timeout", "peer_lost", "mismatch"):
        # The rank that held up the rest is likely the one whose own failure has no name to it.
        is_unnamed = diagnosis.symptom in LOGGED.own and not (verdict and verdict.culprits)
        if is_unnamed and divergence.verdict.culprits:
            reason = f"{divergence.what}: {divergence.verdict.reason}"
            verdict = replace(divergence.verdict, reason=reason, hint=None)
        return diagnosis, verdict
    if diagnosis.seq is None:
        diagnosis = diagnosis.model_copy(update={"op": entry.op, "seq": entry.seq})
    verdicts = [divergence.verdict, verdict] if verdict else [divergence.verdict]
    return diagnosis, min(
        verdicts, key=lambda each: (get_args(Confidence).index(each.confidence), not each.hint)
    )


def _concluded(
    diagnosis: Diagnosis, verdict: Verdict | None, roster: Roster, notes: list[str]
) -> Diagnosis:
    sentences = [f"{diagnosis.explanation}."]
    if diagnosis.hosts:
        sentences = [f"{diagnosis.explanation} (host {', '.join(diagnosis.hosts)})."]
    if verdict:
        lead = "" if verdict.culprits else "no culprit can be named: "
        sentences.append(lead + verdict.reason)
        culprits = verdict.culprits
        if culprits and culprits.last < len(roster.file_ranks):
            culprits = RankSet(roster.file_ranks[rank] for rank in culprits)
        if culprits != verdict.culprits:
            sentences.append(
                f"The run was shrunk: {verdict.culprits.label} played {culprits.label}."
            )
        if culprits and roster.numbers_are_local:
            notes = [*notes, "The log numbers ranks within a group, taken to be the default one."]
        evidence = list(diagnosis.evidence)
        quoted_already = {(each.file, each.text) for each in evidence}
        evidence += (e for e in verdict.evidence if (e.file, e.text) not in quoted_already)
        judgement = {
            "culprits": list(culprits),
            "confidence": verdict.confidence,
            "cause": verdict.cause,
            "evidence": evidence,
        }
        diagnosis = diagnosis.model_copy(update=judgement)
    return diagnosis.model_copy(
        update={
            "explanation": " ".join(map(_sentence, sentences)),
            "world_size": max([roster.world_size, *(r + 1 for r in diagnosis.culprits)]) or None,
            "next_steps": next_steps(
                diagnosis, verdict.hint if verdict else None, knows_world=roster.is_certain
            ),
            "notes": notes,
        }
    )


def _sentence(text: str) -> str:
    return text if text.startswith("torch") else text[:1].upper() + text[1:]
