"""What to make of an exception that the catalogue does not know, from its place and its company."""

import re
from collections import defaultdict

from hangsim.diagnosis.catalogue.signs import NAMED, SIGNS
from hangsim.diagnosis.catalogue.vocabulary import Sign

from ..logs.sightings import EXCEPTION, Sighting

UNKNOWN_TIMEOUT = Sign("unknown_timeout", "collective_timeout")
UNKNOWN_MISMATCH = Sign(
    "unknown_mismatch",
    "mismatch",
    says="{who} raised an error which says that the ranks differ",
    blames_nobody="the rank that notices need not be the one that strayed.",
)

_REPORTS_OF_OTHERS = re.compile(
    r"ChildFailed|Process(Raised|Exited)|CalledProcess|Signal|Ray|Actor|TrainingFailed|EngineDead"
)
_PASSED_ON = re.compile(r": Caught \w+ in (?:DataLoader worker|pin memory thread|replica)")
_CIRCUMSTANCES = [(sign, each) for sign in SIGNS for each in sign.raised_as]
_FALLOUT = re.compile(r"Dist|Rendezvous|BrokenPipe|Connection|EOF|Empty$")
_CUT_FILE = "EOFError: Ran out of input"
"""pickle's words for a file that ends early. A closed pipe gives a bare EOFError."""
_OF_THE_STACK = re.compile(r"NCCL|nccl|[Gg]loo|c10d|RuntimeError[: ]*($|\[[/.])")
_TIMEOUT = re.compile(
    r"(?i)time[ds]?[ _-]?out|deadline|(?:expired|gave up) after|gave up waiting|waited for"
    r"|(?:not (?:respond|answer|arrive|join)|no (?:response|answer|reply))\b.*\b(?:within|after)\b"
    r"|\b(?:not|no|never|still)\b.*\b(?:within|after|in|for) "
    r"\d[\d.]* ?(?:m?s|sec(?:ond)?s?|min(?:ute)?s?)\b"
)
_RANKS_DIFFER = re.compile(
    r"(?i)(?:differ|disagree|mismatch|inconsisten|not (?:the )?same|out of sync).{0,80}?"
    r"\b(?:across|between|among) (?:all |the |different )*(?:ranks|processes|workers|devices)\b"
)
_MISTAKES = re.compile(r"(Attribute|Import|Index|Key|ModuleNotFound|Name|Syntax|Type|Value)Error")
_NO_RANK_AWAITED = re.compile(
    r"(?i)https?\b|HTTPS?Conn|urllib|requests\.|boto|Read ?time|Connect ?Timeout"
    r"|DataLoader|subprocess"
)
_OBJECT_CALL = re.compile(r"_object(_list)?$")
_GARBLED = re.compile(
    r"UnpicklingError|EOFError|size calculation overflowed|negative dimension|SymIntArrayRef"
    r"|allocate (?:\d{4,}\.\d+ GiB|\d{13,} bytes)"
)


def weigh_exceptions(sightings: list[Sighting]) -> None:
    for each in sightings:
        if sign := _by_circumstance(each):
            each.recast(sign)
        elif _OBJECT_CALL.search(each.fields.get("function", "")) and _GARBLED.search(each.text):
            each.recast(NAMED["garbled_object"])
        elif each.shows("garbled_object") and "framed" in each.fields and not each.op:
            each.recast(EXCEPTION)  # No collective gave it that size.
        elif each.sign is EXCEPTION:
            _weigh(each)
    _unwrap(sightings)
    _find_waits(sightings)


def count_hearsay(sightings: list[Sighting]) -> None:
    """That another process failed is worth telling, where nothing else is."""
    if not any(each.symptom for each in sightings):
        for each in sightings:
            if each.sign is EXCEPTION and "traced" in each.fields:
                each.symptom, each.weak = "user_error", True


def is_timeout(sighting: Sighting) -> bool:
    """Whether its words are those of a timer that may have covered a wait for another rank."""
    return bool(
        _TIMEOUT.search(sighting.text)
        and not _MISTAKES.fullmatch(sighting.fields.get("exception", ""))
        and not _NO_RANK_AWAITED.search(sighting.text)
    )


def _by_circumstance(sighting: Sighting) -> Sign | None:
    for sign, (error, frame) in _CIRCUMSTANCES:
        if error in sighting.text and (not frame or f"under {frame}" in sighting.fields):
            return sign
    return None


def _unwrap(sightings: list[Sighting]) -> None:
    """torch raises a worker's or a thread's error anew, and prints the original after that."""
    wrappers: dict[tuple[str, int | None, int | None], Sighting] = {}
    for each in sightings:
        if each.shows("exception"):
            writer = each.file, each.rank, each.label
            if (wrapper := wrappers.pop(writer, None)) and each.symptom and not each.weak:
                wrapper.symptom = None
            if _PASSED_ON.search(each.text):
                wrappers[writer] = each


def _weigh(sighting: Sighting) -> None:
    """It is the script's own, unless it looks not."""
    kind, function = sighting.fields["exception"], sighting.fields.get("function", "")
    if _REPORTS_OF_OTHERS.match(kind) or "ignored" in sighting.fields:
        sighting.symptom = None
    elif kind == "KeyboardInterrupt":
        sighting.symptom, sighting.weak = "killed", True
    else:
        if function.startswith("init_process_group"):
            sighting.symptom = "setup_error"
        in_a_call = kind == "RuntimeError" and sighting.op is not None
        sighting.weak = bool(
            in_a_call
            or (_FALLOUT.match(kind) and _CUT_FILE not in sighting.text)
            or _OF_THE_STACK.search(sighting.text)
            or not (sighting.uncaught or "traced" in sighting.fields)
        )
        if kind == "MemoryError" and not sighting.weak:
            sighting.recast(NAMED["host_memory"])
        elif _RANKS_DIFFER.search(sighting.text) and not sighting.weak:
            sighting.recast(UNKNOWN_MISMATCH)


def _find_waits(sightings: list[Sighting]) -> None:
    """A timeout is a wait for a rank if it is in a collective, or most that failed had it."""
    alike: dict[str, list[Sighting]] = defaultdict(list)
    for each in sightings:
        if each.sign is EXCEPTION and each.symptom == "user_error" and is_timeout(each):
            words = each.text[each.text.find(each.fields["exception"]) :]
            alike[re.sub(r"[\d.]+", "0", words)[:60]].append(each)
    failed = {each.rank for each in sightings if each.symptom and not each.weak} - {None}
    for timeouts in alike.values():
        ranks = {each.rank for each in timeouts} - {None}
        is_common = (len(ranks) or len(timeouts)) >= max(2, len(failed - ranks))
        for each in timeouts:
            if is_common or each.op:
                each.recast(UNKNOWN_TIMEOUT)
