"""The options of the training script: Megatron-LM's, torchtitan's and those of a Trainer."""

import re

from .findings import Findings, Value
from .options import Options

_MOST_STEPS = 10**12
_MEGATRON_SIZES = {
    "tp": "tensor-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
}
_TITAN_SIZES = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline"}
#: What gives each framework away: in the script's name, or in the name of an option.
_SIGNS = {
    "torchtitan": r"torchtitan|^parallelism\.|^comm\.|^job\.config-file",
    "megatron": r"pretrain_(gpt|bert|t5|mamba)|-model-parallel-size$|^distributed-timeout-",
    "lightning": r"^trainer\.(num-nodes|devices|strategy)$",
    "transformers": r"^ddp-(timeout|backend)$|^per-device-train-batch-size$",
}


def read_trainer(script: Value, options: Options, findings: Findings) -> None:
    for framework, sign in _SIGNS.items():
        named = {script.text: script, **options.values}
        if given := next((each for name, each in named.items() if re.search(sign, name)), None):
            findings.state("stack.framework", framework, given)
            break
    if deepspeed := options.get("deepspeed", "deepspeed-config"):
        findings.guess("stack.framework", "deepspeed", deepspeed.origin)
    backend = options.get("distributed-backend", "ddp-backend")
    if backend and (name := findings.text(backend)):
        if name.lower() in ("nccl", "gloo"):
            findings.state("stack.backend", name.lower(), backend)
        else:
            findings.unresolved(backend, "the model has only nccl and gloo")
    findings.timeout("timeouts.process_group", options.get("ddp-timeout"))
    _read_megatron(options, findings)
    _read_torchtitan(options, findings)
    background = options.get("async-save", "checkpoint.async-mode")
    if background and findings.text(background) not in (None, "disabled"):
        findings.state("saves_in_background", True, background)
    if early := options.get("exit-duration-in-mins"):
        findings.leave_out(early, "the program does not save and stop when that time is up")
    for key, names in {
        "steps": ("train-iters", "training.steps", "max-steps"),
        "save_interval": ("save-interval", "checkpoint.interval", "save-steps"),
    }.items():
        # These also take -1 and fractions, and only shape a program that is a guess anyway.
        if (given := options.get(*names)) and given.text.replace("_", "").isdecimal():
            findings.count(key, given, most=_MOST_STEPS)


def _read_megatron(options: Options, findings: Findings) -> None:
    for name, option in _MEGATRON_SIZES.items():
        findings.count(f"parallel.{name}", options.get(option))
    findings.timeout("timeouts.process_group", options.get("distributed-timeout-minutes"), 60)
    findings.timeout("later_timeout", options.get("distributed-timeout-seconds-after-init"))
    if mapping := options.get("use-tp-pp-dp-mapping"):
        findings.state("order", ("tp", "cp", "ep", "pp", "dp"), mapping)
    if findings.get("parallel.pp", 1) > 1:
        findings.count("global_batch", options.get("global-batch-size"), most=_MOST_STEPS)
        findings.count("micro_batch", options.get("micro-batch-size"))
    if virtual := options.get("num-layers-per-virtual-pipeline-stage"):
        findings.note(virtual.place, "an interleaved pipeline is written as plain 1F1B.")


def _read_torchtitan(options: Options, findings: Findings) -> None:
    sections = ("parallelism", "training", "experimental")
    for name, word in _TITAN_SIZES.items():
        given = options.get(*(f"{section}.{word}-parallel-degree" for section in sections))
        findings.count(f"parallel.{name}", given)
    findings.timeout("timeouts.process_group", options.get("comm.init-timeout-seconds"))
    findings.timeout("later_timeout", options.get("comm.train-timeout-seconds"))
    schedule = options.get("parallelism.pipeline-parallel-schedule")
    if schedule and (name := (findings.text(schedule) or "").lower()):
        if name in ("1f1b", "gpipe"):
            findings.state("schedule", name, schedule)
        else:
            findings.note(schedule.place, "this schedule is written as plain 1F1B.")
    if findings.get("stack.framework") == "torchtitan":
        findings.adopt("is_sharded", "stack.framework")
        if config := options.get("job.config-file", "config"):
            findings.note(config.place, f"what {config.name} names is not read. It may set more.")
