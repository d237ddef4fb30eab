"""A stand-in for the training loop, in the shape that the job's options give it."""

from typing import Any

from hangsim.scenarios import format_duration
from hangsim.scenarios.pytorch.frameworks import FRAMEWORKS

from .findings import Finding, Findings

Steps = list[dict[str, Any]]

_MOST_MICROBATCHES = 32
"""Each is simulated, and more of them only make a guessed step slower to review."""
_STEP_S, _LOAD_S, _SAVE_S = 2.0, 60.0, 30.0
_USUAL_STEPS, _USUAL_INTERVAL = 10_000, 500
_SHORT_LIMIT_S = 1200


def stand_in(
    findings: Findings, parallel: dict[str, int]
) -> tuple[Steps, list[tuple[dict[str, Any], str]]]:
    """The steps, and the remarks on some of them."""
    limit_s = findings.get("timeouts.job", float("inf"))
    # It has to end well within the limit, or a review would blame the limit for a guess.
    scale = min(1.0, limit_s / _SHORT_LIMIT_S)
    affordable = min(limit_s / 3 / scale, 1e7)
    remarks: list[tuple[dict[str, Any], str]] = []

    def timed(op: str, name: str, seconds: float) -> dict[str, Any]:
        step = {"op": op, "name": name, "takes": format_duration(seconds * scale)}
        remarks.append((step, "GUESS"))
        return step

    def iteration() -> Steps:
        data = {"group": "dp"} if "dp" in parallel else {}
        steps: Steps = []
        if "is_sharded" in findings:
            steps.append({"op": "all_gather", "size": "100MB", **data})
        inner = {"tp": "all_reduce", "cp": "all_gather", "ep": "all_to_all"}
        steps += [
            {"op": op, "group": g, "size": "32MB"} for g, op in inner.items() if g in parallel
        ]
        if "pp" in parallel:
            steps.append(_pipeline(findings, parallel, _STEP_S * scale, remarks))
        else:
            steps.append(timed("work", "step", _STEP_S))
        if "dp" in parallel or not parallel:
            reduction = "reduce_scatter" if "is_sharded" in findings else "all_reduce"
            steps.append({"op": reduction, "name": "gradients", "size": "100MB", **data})
        return steps + [{"op": "all_reduce", "name": "loss", "size": 4}] * bool(parallel)

    program: Steps = [{"op": "init"}]
    rules = FRAMEWORKS.get(findings.get("stack.framework"))
    for name in parallel:
        program.append({"op": "new_group", "group": name})
        if rules and rules.shares_timeout:
            timeout = findings.found["timeouts.process_group"]
            program[-1]["timeout"] = format_duration(timeout.value)
            remarks.append((program[-1], timeout.remark))
    program += [timed("work", "load", _LOAD_S), {"op": "barrier"}]
    if later := findings.found.get("later_timeout"):
        for group in (None, *parallel):
            change = {"op": "set_timeout", "group": group, "timeout": format_duration(later.value)}
            program.append(change)
            remarks.append((change, later.remark))

    asked = findings.get("steps", _USUAL_STEPS)
    interval = min(findings.get("save_interval", _USUAL_INTERVAL), asked)
    interval = max(1, min(interval, int(affordable / _STEP_S)))
    saves = max(1, min(asked // interval, int(affordable / (interval * _STEP_S + _SAVE_S))))
    training = {"op": "loop", "name": "train", "times": interval, "body": iteration()}
    body = [training, timed("checkpoint", "save", _SAVE_S), {"op": "barrier"}]
    if background := findings.found.get("saves_in_background"):
        body[1]["async"] = True
        remarks.append((body[1], f"GUESS: its duration; async: {background.remark}"))
    program += [{"op": "loop", "name": "saves", "times": saves, "body": body}, {"op": "destroy"}]
    for step, key, value in (
        (training, "save_interval", interval),
        (program[-2], "steps", saves * interval),
    ):
        is_given = findings.get(key) == value
        remarks.append((step, findings.found[key].remark if is_given else "GUESS"))
    return program, remarks


def _pipeline(
    findings: Findings,
    parallel: dict[str, int],
    step_s: float,
    remarks: list[tuple[dict[str, Any], str]],
) -> dict[str, Any]:
    if "global_batch" in findings and "micro_batch" in findings:
        batch = findings.found["global_batch"]
        at_once = findings.get("micro_batch") * parallel.get("dp", 1) * parallel.get("ep", 1)
        count, rest = divmod(batch.value, at_once)
        if count and not rest:
            origin = f"{batch.origin}, over {at_once}"
            findings.put("microbatches", Finding(count, origin, is_guess=batch.is_guess))
    findings.guess("microbatches", parallel["pp"], "one for each stage")
    count = min(findings.get("microbatches"), _MOST_MICROBATCHES)
    origin = findings.found["microbatches"].remark
    if count < findings.get("microbatches"):
        origin = f"cut from {findings.get('microbatches')}, {origin}"
    forward_s = step_s / (count + parallel["pp"] - 1) / 3
    step = {
        "op": "pipeline",
        "group": "pp",
        "schedule": findings.get("schedule", "1f1b"),
        "microbatches": count,
        "forward": format_duration(forward_s),
        "backward": format_duration(2 * forward_s),
        "size": "4MB",
    }
    remarks.append((step, f"GUESS: durations; microbatches: {origin}"))
    return step
