"""Accelerate's YAML and DeepSpeed's JSON."""

from collections.abc import Iterator
from typing import Any

from hangsim.scenarios.errors import Path, dotted
from hangsim.scenarios.files.document import Document

from .findings import Findings, Value
from .options import Options

ACCELERATE_KEYS = ("compute_environment", "distributed_type", "num_processes", "num_machines")
DEEPSPEED_KEYS = (
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "tensor_parallel",
    "pipeline",
    "bf16",
    "fp16",
)


def value_at(document: Document, *path: str | int) -> Value | None:
    """The scalar at this path, if there is one."""
    found = item_at(document, *path)
    return Value(found, dotted(path[-2:]), document.place(path)) if isinstance(found, str) else None


def item_at(document: Document, *path: str | int) -> Any:
    found = document.data
    for key in path:
        if isinstance(found, list) and isinstance(key, int):
            found = found[key] if key < len(found) else None
        else:
            found = found.get(key) if isinstance(found, dict) else None
    return found


def accelerate_options(document: Document) -> Options:
    """Its keys are the options of `accelerate launch`, whichever section they are in."""
    values = {str(path[-1]): value_at(document, *path) for path in _paths(document.data, ())}
    return Options({name: each for name, each in values.items() if each})


def read_deepspeed_config(document: Document, findings: Findings) -> None:
    def given(*path: str) -> Value | None:
        value = value_at(document, *path)
        return None if value and value.text.lower() in ("auto", "0", "0.0") else value

    findings.guess("stack.framework", "deepspeed", f"{document.source} is DeepSpeed's")
    findings.count("parallel.tp", given("tensor_parallel", "autotp_size"))
    findings.count("parallel.cp", given("sequence_parallel_size"))
    findings.count("parallel.pp", given("pipeline", "stages"))
    if (stage := given("zero_optimization", "stage")) and findings.number(stage) == 3:
        findings.state("is_sharded", True, stage)
    if "parallel.pp" in findings:
        findings.count("microbatches", given("gradient_accumulation_steps"))
    whole = given("train_batch_size")
    parts = (given("train_micro_batch_size_per_gpu"), given("gradient_accumulation_steps"))
    if whole and all(parts):
        batch, micro, accumulated = (findings.number(each, most=10**12) for each in (whole, *parts))
        if batch and micro and accumulated and batch % (micro * accumulated) == 0:
            findings.state("replicas", batch // (micro * accumulated), whole)


def _paths(data: Any, path: Path) -> Iterator[Path]:
    if isinstance(data, dict):
        for key, inner in data.items():
            yield from _paths(inner, (*path, key))
    elif path:
        yield path
