"""The sentence that says why a job ended as it did."""

from hangsim.scenarios import Status, format_duration

from .grammar import predicate
from .reasons import reason
from .run import Wait
from .waitgraph import WaitGraph


def explain(graph: WaitGraph, status: Status) -> str:
    blame = graph.blame
    if blame.reason == "none":
        if status == "hung":
            return f"The job was still making progress at {format_duration(graph.at_s)}."
        if status == "failed":
            return f"The job was ended at {format_duration(graph.at_s)}, still making progress."
        return "Every rank finished."
    waited = [_waited(wait, graph.at_s) for wait in graph.chain[:2]]
    states = [
        predicate(ranks & blame.ranks, text) for ranks, text in graph.states if ranks & blame.ranks
    ][:3]
    match blame.reason:
        case "failed":
            clauses = states + [clause for clause in waited[:1] if graph.chain[0].on & blame.ranks]
        case "mismatch":
            return reason("calls_differ", calls="; ".join(states) or "the calls differed")
        case "cycle":
            clauses = [predicate(blame.ranks, "waited for each other in a cycle"), *waited]
        case _:
            clauses = waited[:1] + states
    sentence = "; ".join(clauses) or predicate(blame.ranks, "was stuck")
    return f"{sentence[0].upper()}{sentence[1:]}.{_if_one_call_ahead(graph)}"


def awaited(wait: Wait) -> str:
    """What a wait is for: `rank 0's NCCL id`, `ranks 2-3 in all_reduce of tp`."""
    group = f" of {wait.group}" if wait.group else ""
    if wait.what is None:
        return f"{wait.on.label} in {wait.where}{group}"
    if len(wait.on) == 1:
        return f"{wait.on.label}'s {wait.what}"
    return f"the {wait.what}" + (f" of {wait.on.label}" if wait.on else "")


def _if_one_call_ahead(graph: WaitGraph) -> str:
    """One rank is in a collective, and all its peers are done: the odd one is likely itself."""
    if graph.blame.reason != "awaited" or len(graph.waits) != 1:
        return ""
    [wait] = graph.waits
    if (
        wait.what
        or not len(wait.ranks) == 1 < len(wait.on)
        or wait.on & (graph.stalled | graph.working)
    ):
        return ""
    return " " + reason("one_call_ahead", rank=wait.ranks.label, number=wait.ranks.first)


def _waited(wait: Wait, at_s: float) -> str:
    waited_s = at_s - wait.since_s
    length = f" {format_duration(waited_s)}" if waited_s >= 0.5 else ""
    return f"{wait.ranks.label} waited{length} for {awaited(wait)}"
