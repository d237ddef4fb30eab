"""`#SBATCH` lines and srun's options."""

import math
import re
import shlex
from dataclasses import replace
from functools import partial

from hangsim.scenarios.errors import quoted

from .findings import Finding, Findings, Value
from .options import Options, options_of
from .shell.variables import Variable, Variables

BARE_FLAGS = "luvKOQksEXZHI"
"""srun's short options that take no word after them."""
USUAL_GPUS = 8
_DIRECTIVE = re.compile(r"\s*#SBATCH\b(.*)", re.IGNORECASE)
_TIME = re.compile(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_OTHER_GPU = re.compile(r"\b(?:[vp]100|g?h200|a40|l40s?|t4|mi\d{3}[ax]?)\b")
_RESTARTS = "a review's prices assume that a failed job is put back, after failures.restart"
#: The options that change how a job ends, and that a scenario cannot say.
_LEFT_OUT = {
    ("signal",): "no rank is warned of the time limit, or saves a checkpoint on a signal",
    ("requeue",): f"Slurm's requeue is not simulated, but {_RESTARTS}",
    ("no-requeue",): _RESTARTS,
    ("k", "no-kill"): "what Slurm does about a node that is down is not simulated",
    ("time-min",): "timeouts.job is the whole of --time, though Slurm may grant less",
    ("deadline",): "only --time limits the job",
}


def has_directives(text: str) -> bool:
    return any(_DIRECTIVE.match(line) for line in text.split("\n"))


def read_directives(text: str, source: str, findings: Findings) -> Variables:
    """Returns the variables that Slurm then gives the script."""
    options, is_header = Options(), True
    for number, line in enumerate(text.split("\n"), start=1):
        place, directive = f"{source}:{number}", _DIRECTIVE.match(line)
        is_header &= not line.strip() or line.lstrip().startswith("#")
        if not directive:
            continue
        if not (is_header and line.startswith("#SBATCH")):
            why = "is indented or not in capitals" if is_header else "comes after a command"
            findings.note(place, f"sbatch ignores this line, since it {why}.")
            continue
        try:
            words = shlex.split(directive[1], comments=True)
        except ValueError:
            findings.note(place, "this line is not resolved: a quote is not closed.")
            continue
        if words[:1] in (["hetjob"], ["packjob"]):
            findings.note(place, "only the first part of a heterogeneous job is read.")
            break
        options |= options_of(words, partial(_directive, place))
    read_allocation(options, findings)
    _read_time(options.get("t", "time"), findings)
    _name_what_is_left_out(options, findings)
    known = {
        "SLURM_NNODES SLURM_JOB_NUM_NODES": "nodes",
        "SLURM_NTASKS SLURM_NPROCS": "tasks",
        "SLURM_NTASKS_PER_NODE": "tasks_per_node",
        "SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE": "gpus_per_node",
    }
    variables = {
        name: Variable((str(findings.get(key)),), source, is_exported=True)
        for names, key in known.items()
        for name in names.split()
        if key in findings and not findings.found[key].is_guess
    }
    for name in ("gpus", "gpus-per-node", "gpus-per-task", "cpus-per-task"):
        if given := options.get(name):
            variable = Variable((given.text,), given.place, is_exported=True)
            variables[f"SLURM_{name.upper().replace('-', '_')}"] = variable
    return variables


def _directive(place: str, text: str, flag: str) -> Value:
    unknown = "sbatch expands no variable in an #SBATCH line" if "$" in text else None
    return Value(text, flag, place, unknown)


def read_allocation(options: Options, findings: Findings) -> None:
    """Nodes, tasks and GPUs, which sbatch and srun ask for in the same words."""
    nodes = options.get("N", "nodes")
    if nodes and (limits := re.fullmatch(r"(\d+)-(\d+)", nodes.text)):
        nodes = Value(limits[2], nodes.name, nodes.place, assumed=f"the most of {nodes.text}")
    findings.count("nodes", nodes)
    findings.count("tasks", tasks := options.get("n", "ntasks"))
    findings.count("tasks_per_node", each := options.get("ntasks-per-node", "tasks-per-node"))
    per_node = _gpus(options.get("gpus-per-node"), findings) or _gres(options, findings)
    in_all = _gpus(options.get("G", "gpus"), findings)
    findings.count("gpus_per_node", per_node)
    if not nodes and tasks and "tasks" in findings and "tasks_per_node" in findings:
        _divide("nodes", "tasks", "tasks_per_node", findings)
    if in_all and not per_node and (gpus := findings.number(in_all)):
        findings.state("gpus", gpus, in_all)
        findings.guess("nodes", math.ceil(gpus / USUAL_GPUS), f"{in_all.origin}, 8 to a node")
        _divide("gpus_per_node", "gpus", "nodes", findings)
    if "nodes" in findings and tasks and not each and "tasks" in findings:
        _divide("tasks_per_node", "tasks", "nodes", findings)
    elif "nodes" in findings and "tasks_per_node" in findings and not tasks:
        count = findings.get("nodes") * findings.get("tasks_per_node")
        findings.put("tasks", Finding(count, "", is_guess=findings.found["nodes"].is_guess))
    per_task = _gpus(options.get("gpus-per-task"), findings)
    if per_task and not per_node and (gpus := findings.number(per_task)):
        findings.state("gpus_per_node", gpus * findings.get("tasks_per_node", 1), per_task)
    for given in options.values.values():
        is_about_gpus = given.name.lstrip("-") in ("C", "constraint", "gres", "G") or (
            "gpus" in given.name
        )
        if is_about_gpus and (model := re.search(r"a100|h100|b200", given.text.lower())):
            findings.state("gpu", model[0], given)
        elif is_about_gpus and (model := _OTHER_GPU.search(given.text.lower())):
            findings.leave_out(replace(given, name=model[0]), "no preset has that GPU's links")


def read_srun(options: Options, findings: Findings) -> None:
    allocated, limit = findings.found.get("nodes"), findings.found.get("timeouts.job")
    read_allocation(options, findings)
    if allocated and findings.get("nodes") < allocated.value:
        _doubt_smaller_step(options, allocated, findings)
    if kill := options.get("K", "kill-on-bad-exit"):
        # Its value is optional, so the next word is not it.
        findings.state("stack.env.SLURM_KILL_BAD_EXIT", int(kill.text != "0"), kill)
    findings.count("stack.env.SLURM_WAIT", options.get("W", "wait"), least=0)
    _read_time(options.get("t", "time"), findings)
    if limit and limit.value < findings.get("timeouts.job"):
        findings.put("timeouts.job", limit)
    _name_what_is_left_out(options, findings)


def _doubt_smaller_step(options: Options, allocated: Finding, findings: Findings) -> None:
    """A step on one chosen node is mostly one of many, from a loop over the job's nodes."""
    step = findings.found["nodes"]
    chosen = options.get("w", "nodelist", "r", "relative")
    if chosen and step.value == 1:
        origin = f"{allocated.origin}, if each node gets an srun like that of {chosen.place}"
        findings.put("nodes", Finding(allocated.value, origin, is_guess=True))
    elif not options.get("N", "nodes"):
        findings.put("nodes", replace(step, is_guess=True))


def _name_what_is_left_out(options: Options, findings: Findings) -> None:
    for names, why in _LEFT_OUT.items():
        if given := options.get(*names):
            findings.leave_out(given, why)


def _divide(key: str, whole: str, parts: str, findings: Findings) -> None:
    over, under = findings.found[whole], findings.found[parts]
    is_guess = over.is_guess or under.is_guess or over.value % under.value > 0
    value = math.ceil(over.value / under.value)
    findings.put(key, Finding(value, f"{over.origin}, over {under.value}", is_guess=is_guess))


def _gres(options: Options, findings: Findings) -> Value | None:
    """`--gres=gpu`, `gpu:8`, `gpu:a100:8`, among other resources."""
    given = options.get("gres")
    if not given or not (text := findings.text(given)):
        return None
    gpus = [each for each in text.split(",") if re.match(r"(gres/)?gpu(:|$)", each, re.IGNORECASE)]
    if not gpus:
        return None
    last = gpus[0].rpartition(":")[2]
    return Value("1" if last[:1].isalpha() else last, given.name, given.place, None, given.assumed)


def _gpus(given: Value | None, findings: Findings) -> Value | None:
    """`8` or `a100:8`."""
    if not given or (text := findings.text(given)) is None:
        return None
    return Value(text.rpartition(":")[2], given.name, given.place, None, given.assumed)


def _read_time(given: Value | None, findings: Findings) -> None:
    if not given or (text := findings.text(given)) is None:
        return
    if text.lower() in ("infinite", "unlimited", "-1"):
        return
    time = _TIME.fullmatch(text)
    if not time:
        forms = "M, M:S, H:M:S, D-H, D-H:M or D-H:M:S"
        findings.unresolved(given, f"{quoted(text)} is not one of Slurm's times: {forms}")
        return
    parts = [int(each) for each in time.groups()[1:] if each is not None]
    units = (3600, 60, 1) if time[1] or len(parts) == 3 else (60, 1)
    seconds = int(time[1] or 0) * 86400 + sum(
        n * unit for n, unit in zip(parts, units, strict=False)
    )
    if seconds:
        findings.seconds("timeouts.job", math.ceil(seconds / 60) * 60, given)
