"""Finds the command that starts the job, and takes it apart: srun, launcher, script, variables."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hangsim.scenarios import Settings, Stack, Timeouts

from . import launchers, slurm
from .findings import Finding, Findings, Value
from .options import Options, Written, is_value
from .shell.doubts import is_known, plain, unmarked
from .shell.script import base_name
from .trainers import read_trainer

_WRAPPERS = re.compile(
    r"srun|mpirun|mpiexec|exec|time|nohup|env|timeout|stdbuf|numactl|nsys|ssh|pdsh|sudo|(ba)?sh|"
    r"singularity|apptainer|docker|podman(-hpc)?|enroot|shifter|conda|mamba|micromamba|uv|poetry|pixi"
)
_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
}
_PYTHON = re.compile(r"python[\d.]*")
_NAMES_A_THING = ("-n", "--name", "-p", "--partition", "-J", "--job-name")
_MANAGES_PACKAGES = {"pip", "install", "activate", "add", "create", "build", "pull", "import"}
_OF_TORCHRUN = re.compile(r"--(nnodes|nproc.per.node|rdzv.\w+|standalone|node.rank|max.restarts)\b")
_RANKS_OF_TORCHRUN = re.compile(r"--nproc.per.node\b")
_REACHES_NODES = {"srun", "mpirun", "mpiexec", "ssh", "pdsh"}
#: The variables that people set for a hang's sake, and that a scenario has no use for.
_LEFT_OUT = {
    "CUDA_LAUNCH_BLOCKING": "in the model the script runs ahead of its GPU",
    "NCCL_TIMEOUT": "neither torch nor NCCL reads it, though the training script may",
}
#: The launchers' flags that the script may follow.
_BARE = re.compile(
    r"-m|--(module|standalone|no.python|run.path|use.\w+|multi.gpu|cpu|no.local.rank|no.ssh\w*)"
)


@dataclass(frozen=True)
class Invocation:
    """A command that may start the job, and where in its words each program begins."""

    written: Written
    launcher: str | None
    start: int
    """The launcher's word, or else the interpreter's or the script's."""
    is_lookalike: bool = False
    """Whether the launcher is known only by its options, which are torchrun's."""

    @property
    def wrappers(self) -> list[str]:
        return [base_name(word) for word in self.written.command.words[: self.start]]

    @property
    def is_in_each_pod(self) -> bool:
        return "PET_NNODES" in self.written.command.variables

    @property
    def weight(self) -> tuple[bool, bool, bool]:
        """How likely it is to be the training job."""
        has_script = any(".py" in word for word in self.written.command.words)
        is_spread = bool({"srun", "mpirun", "mpiexec"} & set(self.wrappers))
        return self.launcher is not None, is_spread and has_script, has_script or is_spread

    def parts(self) -> tuple[Sequence[str], Sequence[str]]:
        """The launcher's own words, and the script with its arguments."""
        words = self.written.command.words[self.start :]
        if self.launcher is None:
            return (), words
        for index, (before, word) in enumerate(pairwise(words), start=1):
            takes_it = re.fullmatch(r"--?[^=]+", before) and not _BARE.fullmatch(plain(before))
            is_hidden = len(word) == 1 and not is_known(word)
            if not (word.startswith("-") or is_hidden or (takes_it and is_value(word))):
                return words[1:index], words[index:]
        return words[1:], ()


def invocation(written: Written) -> Invocation | None:
    words = [base_name(word) for word in written.command.words]
    first = next((word for word in words if "=" not in word), "")
    counts_ranks = any(map(_RANKS_OF_TORCHRUN.match, words))
    is_program = first in (*_LAUNCHERS, "accelerate") or _PYTHON.fullmatch(first) or counts_ranks
    if not (is_program or _WRAPPERS.fullmatch(first) or not is_known(first) or first[-3:] == ".py"):
        return None
    python = None
    for index, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        if counts_ranks and index and _OF_TORCHRUN.match(word) and not before.endswith(".sh"):
            return Invocation(written, "torchrun", index - 1, is_lookalike=True)
        if before in _NAMES_A_THING or word.startswith("-") or "=" in written.command.words[index]:
            continue
        if word in _MANAGES_PACKAGES:
            return None
        if word in _LAUNCHERS or (before, word) == ("accelerate", "launch"):
            return Invocation(written, _LAUNCHERS.get(word, "accelerate"), index)
        if word.endswith(".py") or (before == "-m" and python is not None):
            return Invocation(written, None, index)
        python = index if _PYTHON.fullmatch(word) else python
    if "srun" in words and python is None and (words[-1][-3:] == ".sh" or not is_known(words[-1])):
        return Invocation(written, None, len(words) - 1)
    return None


def read_invocation(found: Invocation, accelerate: Options, findings: Findings) -> None:
    """`accelerate` is what its YAML says."""
    written, words, wrappers = found.written, found.written.command.words, found.wrappers
    own, script = found.parts()
    command = written.value("", found.launcher or "the script", written.command.place)
    if found.is_lookalike:
        command = replace(command, assumed="or a launcher with its options")
    _read_variables(written, findings)
    if "timeout" in wrappers:
        findings.leave_out(replace(command, name="timeout"), "only --time limits the job")
    if "srun" in wrappers:
        first = wrappers.index("srun") + 1
        inner = (i for i in range(first, found.start) if _WRAPPERS.fullmatch(wrappers[i]))
        given = words[first : next(inner, found.start)]
        slurm.read_srun(written.options(given, bare=slurm.BARE_FLAGS), findings)
    for before, word in pairwise(words):
        if len(word) == 1 and not is_known(word) and not re.fullmatch(r"--?[^=]+", before):
            findings.unresolved(written.value(word, "a part of the command", command.place), "")
    options = written.options(own)
    match found.launcher:
        case "torchrun":
            names = (name for name in written.command.variables if name.startswith("PET_"))
            preset = {name[4:].lower(): v for name in names if (v := written.variable(name))}
            launchers.read_torchrun(Options(preset) | options, command, findings)
        case "accelerate":
            launchers.read_accelerate(accelerate | options, command, findings)
        case "deepspeed":
            launchers.read_deepspeed(options, command, findings)
        case _:
            _read_bare_script(found, command, findings)
    if "srun" in wrappers and findings.get("stack.launcher") == "torchrun":
        findings.state("stack.launcher", "slurm+torchrun", replace(command, name="srun"))
    if found.launcher in ("torchrun", "accelerate") and not found.is_in_each_pod:
        _check_agents(wrappers, command, findings)
    if script:
        name = written.value(unmarked(script[0]), base_name(unmarked(script[0])), command.place)
        read_trainer(name, written.options(script[1:]), findings)
    if findings.get("stack.framework") == "deepspeed":
        findings.timeout("timeouts.process_group", written.variable("DEEPSPEED_TIMEOUT"), 60)


def _check_agents(wrappers: Sequence[str], command: Value, findings: Findings) -> None:
    """The model has one agent on each node, which is what such a script was meant to start."""
    tasks, nodes = findings.get("tasks_per_node", 1), findings.get("cluster.nodes", 1)
    if "srun" in wrappers and tasks > 1:
        problem = f"srun starts {command.name} {tasks} times on each node"
    elif nodes > 1 and findings.get("nodes", 1) > 1 and _REACHES_NODES.isdisjoint(wrappers):
        problem = f"without srun, {command.name} starts only on the first of {nodes} nodes"
    else:
        return
    findings.note(command.place, f"{problem}. The scenario starts it once on each.")


def _read_mpirun(found: Invocation, findings: Findings) -> None:
    """Its options are long, but most often have one dash."""
    words = found.written.command.words[: found.start]
    for flag, text in pairwise(words):
        given = found.written.value(text, flag)
        if re.fullmatch(r"--?(n|np)", flag):
            findings.count("tasks", given)
        elif re.fullmatch(r"--?(N|npernode|ppn)", flag):
            findings.count("cluster.ranks_per_node", given)


def _share_out_tasks(findings: Findings) -> None:
    """Each task is a rank, so their number settles what the options leave open."""
    tasks = findings.found.get("tasks")
    if not tasks or not tasks.origin or tasks.value == 1:
        return
    ranks = findings.get("cluster.ranks_per_node")
    if not ranks and "cluster.nodes" in findings:
        ranks = math.ceil(tasks.value / findings.get("cluster.nodes"))
    elif not ranks:
        gpus = findings.get("gpus_per_node", 1)
        ranks = math.gcd(tasks.value, gpus if gpus > 1 else slurm.USUAL_GPUS)
    nodes, reason = math.ceil(tasks.value / ranks), f"{tasks.origin} makes {tasks.value} ranks"
    findings.guess("cluster.ranks_per_node", ranks, reason)
    if nodes != findings.get("cluster.nodes"):
        findings.put("cluster.nodes", Finding(nodes, reason, is_guess=True))


def _read_bare_script(found: Invocation, command: Value, findings: Findings) -> None:
    wrappers, script = found.wrappers, found.written.command.words[found.start]
    if script.endswith(".sh"):
        findings.note(command.place, f"{unmarked(script)} is not read. Import it too.")
    elif not is_known(base_name(script)):
        findings.unresolved(found.written.value(script, "the program", command.place), "")
    findings.adopt("cluster.nodes", "nodes")
    if found.is_in_each_pod:
        findings.state("stack.launcher", "none", command)
        if findings.get("gpus_per_node", 1) == 1:
            findings.default("cluster.ranks_per_node", 1, f"{command.origin} runs once in each pod")
    elif "srun" not in wrappers:
        nearest = "slurm" if {"mpirun", "mpiexec"} & set(wrappers) else "none"
        findings.guess("stack.launcher", nearest, f"{command.place} has none that the model knows")
        if nearest == "slurm":
            findings.guess("stack.env.SLURM_KILL_BAD_EXIT", 1, "mpirun ends all when one fails")
            _read_mpirun(found, findings)
            _share_out_tasks(findings)
    elif script.endswith(".sh") or not is_known(base_name(script)):
        findings.guess("stack.launcher", "slurm+torchrun", f"{command.place} may start torchrun")
    else:
        findings.state("stack.launcher", "slurm", found.written.value("", "srun", command.place))
        # One task for many GPUs starts its ranks itself.
        if findings.get("tasks_per_node", 1) > 1 or findings.get("gpus_per_node", 1) == 1:
            findings.adopt("cluster.ranks_per_node", "tasks_per_node")
        if "cluster.nodes" not in findings:
            _share_out_tasks(findings)


def _read_variables(written: Written, findings: Findings) -> None:
    inline = re.findall(r"\b([A-Z_]+)=", " ".join(written.command.words))
    settings = Settings(Stack(), Timeouts())
    for name in filter(settings.is_modelled, dict.fromkeys([*written.command.variables, *inline])):
        given, variable = written.variable(name), written.command.variables.get(name)
        if not given and variable and variable.items:
            findings.note(variable.place, f"{name} is not exported, so the job does not get it.")
        if not given or not (text := findings.text(given)):
            continue
        try:
            for launcher in ("torchrun", "slurm"):
                Settings(Stack(launcher=launcher, env={name: text}), Timeouts())
        except ValueError as error:
            findings.unresolved(given, str(error).rstrip("."))
        else:
            findings.state(f"stack.env.{name}", int(text) if text.isdecimal() else text, given)
    for name, text, key, value in (
        ("NCCL_IB_DISABLE", "1", "cluster.inter_node", "socket"),
        ("NCCL_NET", "socket", "cluster.inter_node", "socket"),
        ("NCCL_P2P_DISABLE", "1", "cluster.intra_node", "shm"),
        ("FI_PROVIDER", "efa", "network", "efa"),
    ):
        if (given := written.variable(name)) and given.text.lower() == text:
            findings.state(key, value, given)
    for name, why in _LEFT_OUT.items():
        if (given := written.variable(name)) and given.text != "0":
            findings.leave_out(given, why)
    devices = written.variable("CUDA_VISIBLE_DEVICES")
    if devices and not devices.unknown and "," in devices.text:
        findings.state("gpus_per_node", devices.text.strip(",").count(",") + 1, devices)
    for name in ("tp", "cp"):
        findings.count(
            f"parallel.{name}", written.variable(f"PARALLELISM_CONFIG_{name.upper()}_SIZE")
        )
