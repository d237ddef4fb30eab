"""Settles what the files leave open, and writes the scenario with each value's origin."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hangsim.scenarios import (
    Scenario,
    ScenarioError,
    Settings,
    Stack,
    Timeouts,
    format_duration,
    load,
    read,
)
from hangsim.scenarios.errors import Path
from hangsim.scenarios.files.document import parse
from hangsim.scenarios.files.writer import to_yaml
from hangsim.scenarios.pytorch.frameworks import FRAMEWORKS
from hangsim.scenarios.pytorch.launchers import LAUNCHERS
from hangsim.scenarios.pytorch.versions import NEWEST
from hangsim.scenarios.ranks import MAX_RANKS

from .findings import Findings
from .program import stand_in
from .slurm import USUAL_GPUS
from .widening import adopt_settings, widened

_USUAL_ORDER = ("tp", "cp", "ep", "dp", "pp")
"""Megatron-LM's, torchtitan's and Accelerate's, from the fastest."""
_SECTIONS = ("cluster", "stack", "timeouts")


def draft(
    findings: Findings, name: str, paths: Sequence[str], into: str | None
) -> tuple[str, list[str]]:
    """The scenario's text, and the keys in it that are guesses."""
    recording = load(into) if into else None
    recorded = parse(read(into), into) if into else None
    if recording and recorded:
        adopt_settings(recording, recorded, findings)
    world_size = _settle_cluster(findings, paths[0])
    _settle_stack(findings)
    parallel = _settle_parallel(findings, world_size)
    document: dict[str, Any] = {"version": 1, "name": name}
    remarks: dict[Path, str] = {}
    kept = widened(recording, recorded, world_size, findings) if recording and recorded else {}
    if kept:
        document |= {key: kept[key] for key in ("recorded", "guessed")}
    else:
        document["guessed"] = True
        remarks["guessed",] = "the program is a stand-in: give it real durations, or use --into"
    for section in _SECTIONS:
        keys = [key for key in findings.found if key.startswith(f"{section}.")]
        fields = list(Scenario.model_fields[section].annotation.model_fields)  # type: ignore[union-attr]
        for key in sorted(keys, key=lambda key: fields.index(key.split(".")[1])):
            value = findings.get(key)
            _put(document, key, format_duration(value) if section == "timeouts" else value)
    for each in parallel:
        _put(document, f"parallel.{each}", findings.get(f"parallel.{each}"))
    remarks |= {tuple(key.split(".")): f.remark for key, f in findings.found.items() if "." in key}
    if kept:
        document |= {key: each for key, each in kept.items() if key not in document}
        remarks["program",] = f"from {into}"
        if parallel and not kept["parallel"]:
            findings.note(
                str(into), "its program keeps its own groups. Move it onto those of parallel."
            )
    else:
        document["program"], on_steps = stand_in(findings, parallel)
        by_step = {id(step): remark for step, remark in on_steps}
        remarks |= {
            at: by_step[id(s)]
            for at, s in _steps(document["program"], ("program",))
            if id(s) in by_step
        }
        remarks["program",] = "GUESS, as are its sizes"
    for path in paths:
        short = f"{os.path.basename(path)}:"
        remarks = {at: remark.replace(f"{path}:", short) for at, remark in remarks.items()}
    heading = [
        f"Imported from {', '.join(paths)}. Check each GUESS.",
        *findings.notes,
        *findings.unused,
    ]
    text = to_yaml(document, heading, remarks)
    guesses = [key for key, each in findings.found.items() if "." in key and each.is_guess]
    return text, guesses + ["the program"] * (not into)


def _settle_cluster(findings: Findings, source: str) -> int:
    if "replicas" in findings and not {"nodes", "cluster.nodes"} & set(findings.found):
        sizes = (findings.get(f"parallel.{each}", 1) for each in ("tp", "cp", "pp"))
        ranks, origin = (
            findings.get("replicas") * math.prod(sizes),
            findings.found["replicas"].origin,
        )
        per_node = math.gcd(ranks, USUAL_GPUS) if ranks > USUAL_GPUS else ranks
        findings.guess("nodes", ranks // per_node, f"{origin} makes {ranks} ranks")
        findings.guess("gpus_per_node", per_node, f"{origin} makes {ranks} ranks")
    for key, given, usual in (
        ("cluster.nodes", ["nodes"], 1),
        ("cluster.ranks_per_node", ["tasks_per_node", "gpus_per_node"], USUAL_GPUS),
    ):
        if key not in findings:
            findings.guess(key, usual, "no file says")
            for other in given:
                if other != "tasks_per_node" or findings.get(other, 1) > 1:
                    findings.adopt(key, other, is_guess=other != "nodes" or bool(findings.notes))
    nodes, per_node = findings.found["cluster.nodes"], findings.get("cluster.ranks_per_node")
    allocated = findings.found.get("nodes")
    if allocated and not allocated.is_guess and allocated.value != nodes.value:
        findings.note(
            allocated.origin.partition(" ")[0],
            f"the job has {allocated.value} nodes, but uses {nodes.value} ({nodes.origin}).",
        )
    if nodes.value * per_node > MAX_RANKS:
        raise ScenarioError(
            f"{source}: {nodes.value * per_node:,} ranks are too many. The limit is {MAX_RANKS:,}."
        )
    gpu, network = findings.found.get("gpu"), findings.found.get("network")
    if gpu or network:
        preset = findings.get("gpu", "h100") + "-efa" * bool(network)
        origin = " and ".join(each.origin for each in (gpu, network) if each)
        (findings.default if gpu else findings.guess)("cluster.hardware", preset, origin)
    return int(nodes.value * per_node)


def _settle_stack(findings: Findings) -> None:
    for key, usual, reason in (
        ("stack.backend", "nccl", "the training script chooses it"),
        ("stack.torch", NEWEST, "the newest"),
        ("stack.launcher", "torchrun", "no file says"),
    ):
        if key not in findings:
            findings.guess(key, usual, reason)
    launcher = findings.get("stack.launcher")
    if not LAUNCHERS[launcher].has_agents:
        for key in ("stack.max_restarts", "stack.rendezvous", "timeouts.rendezvous"):
            findings.found.pop(key, None)
    framework = findings.get("stack.framework")
    if rules := FRAMEWORKS.get(framework):
        reason = f"{framework}'s default, unless the training script gives another"
        findings.guess("timeouts.process_group", rules.timeout_s, reason)
        if rules.later_timeout_s:
            findings.guess("later_timeout", rules.later_timeout_s, reason)
    elif "timeouts.process_group" not in findings:
        stack = {"backend": findings.get("stack.backend"), "torch": findings.get("stack.torch")}
        default = Settings(Stack.model_validate(stack), Timeouts()).process_group
        reason = f"{default.source}, unless the training script gives another"
        findings.guess("timeouts.process_group", default.value_s, reason)


def _settle_parallel(findings: Findings, world_size: int) -> dict[str, int]:
    """The sizes above 1, from the fastest. One that does not fit the cluster is left out."""
    sizes, left = {}, world_size
    for name in ("tp", "pp", "cp", "ep"):
        given = findings.found.pop(f"parallel.{name}", None)
        if given and left % given.value:
            findings.note(
                given.origin.partition(" ")[0],
                f"{name} of {given.value} is left out: it does not divide the {left} ranks left.",
            )
        elif given and given.value > 1:
            findings.put(f"parallel.{name}", given)
            sizes[name], left = given.value, left // given.value
    if sizes:
        findings.default("parallel.dp", "auto", "the ranks that are left")
        sizes["dp"] = left
    return {name: sizes[name] for name in findings.get("order", _USUAL_ORDER) if name in sizes}


def _put(document: dict[str, Any], key: str, value: object) -> None:
    *outer, last = key.split(".")
    for each in outer:
        document = document.setdefault(each, {})
    document[last] = value


def _steps(steps: Sequence[dict[str, Any]], path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for index, step in enumerate(steps):
        yield (*path, index), step
        yield from _steps(step.get("body", ()), (*path, index, "body"))
