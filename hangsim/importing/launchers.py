"""The options of torchrun, `accelerate launch` and `deepspeed`."""

import re
from dataclasses import replace

from hangsim.scenarios.errors import quoted

from .findings import Findings, Value
from .options import Options

_MOST_RESTARTS = 1000
_DISTRIBUTED_TYPES = re.compile(r"NO|MULTI_[CG]PU|DEEPSPEED|FSDP|MEGATRON_LM")
_TRUE = ("", "true", "yes", "1")


def read_torchrun(options: Options, command: Value, findings: Findings) -> None:
    """`options` include those that PET_ variables give."""
    findings.state("stack.launcher", "torchrun", command)
    nodes = options.get_abbreviated("nnodes", 3)
    if nodes and (limits := re.fullmatch(r"(\d{1,9}):(\d{1,9})", nodes.text)):
        most = min(int(limits[2]), max(int(limits[1]), findings.get("nodes", int(limits[2]))))
        nodes = replace(nodes, text=str(most), assumed=f"elastic, {nodes.text}")
    findings.count("cluster.nodes", nodes)
    if not nodes:
        findings.default("cluster.nodes", 1, f"{command.origin} has no --nnodes")
    ranks = options.get_abbreviated("nproc-per-node", 2)
    if not ranks:
        findings.default("cluster.ranks_per_node", 1, f"{command.origin} has no --nproc-per-node")
    elif ranks.text.lower() in ("gpu", "auto"):
        findings.adopt("cluster.ranks_per_node", "gpus_per_node")
    else:
        findings.count("cluster.ranks_per_node", ranks)
    has_address = options.get("rdzv-endpoint", "master-port")
    if standalone := options.get("standalone"):
        findings.state("stack.rendezvous", "c10d", standalone)
    elif findings.get("cluster.nodes") == 1 and not has_address:
        findings.guess("stack.rendezvous", "c10d", "a recent torchrun's choice for one node")
    _read_agent(options, findings)


def read_accelerate(options: Options, command: Value, findings: Findings) -> None:
    """`options` are those of its YAML, and over them those of the command line."""
    findings.count("cluster.nodes", machines := options.get("num-machines"))
    if not machines and "unread_config" not in findings:
        findings.default("cluster.nodes", 1, f"{command.origin} has no num_machines")
    findings.adopt("cluster.nodes", "nodes", is_guess=True)
    nodes, processes = findings.get("cluster.nodes", 1), options.get("num-processes")
    if processes and (count := findings.number(processes)):
        if count % nodes:
            findings.unresolved(processes, f"{count} cannot be shared among {nodes} machines")
        else:
            findings.state("cluster.ranks_per_node", count // nodes, processes)
    kind = options.get("distributed-type")
    way = (findings.text(kind) or "").upper()
    if kind and way and not _DISTRIBUTED_TYPES.fullmatch(way):
        findings.unresolved(kind, f"{quoted(kind.text)} is not a type that the model has")
    on_cpu = options.get("cpu", "use-cpu")
    if cpu := kind if way == "MULTI_CPU" else on_cpu if _is_set(on_cpu) else None:
        findings.state("stack.backend", "gloo", cpu)
    uses_deepspeed = way == "DEEPSPEED" or _is_set(options.get("use-deepspeed"))
    starter = findings.text(options.get("deepspeed-multinode-launcher")) or "pdsh"
    is_deepspeeds = uses_deepspeed and nodes > 1 and starter != "standard"
    findings.state("stack.launcher", "deepspeed" if is_deepspeeds else "torchrun", command)
    findings.default("stack.framework", "accelerate", command.origin)
    if not is_deepspeeds:
        _read_agent(options, findings)
    for name, keys in {
        "tp": ("parallelism-config-tp-size", "megatron-lm-tp-degree"),
        "cp": ("parallelism-config-cp-size",),
        "pp": ("megatron-lm-pp-degree",),
    }.items():
        findings.count(f"parallel.{name}", options.get(*keys))
    findings.count("microbatches", options.get("megatron-lm-num-micro-batches"))
    stage = findings.text(options.get("zero-stage"))
    if way == "FSDP" or _is_set(options.get("use-fsdp")) or (uses_deepspeed and stage == "3"):
        findings.state("is_sharded", True, command)


def read_deepspeed(options: Options, command: Value, findings: Findings) -> None:
    through = findings.text(options.get("launcher")) or ""
    findings.state(
        "stack.launcher", "slurm" if through.lower() == "slurm" else "deepspeed", command
    )
    findings.default("stack.framework", "deepspeed", command.origin)
    findings.count("cluster.nodes", nodes := options.get("num-nodes"))
    findings.count("cluster.ranks_per_node", gpus := options.get("num-gpus", "num-accelerators"))
    include = options.get("i", "include")
    if include and (hosts := findings.text(include)):
        findings.state("cluster.nodes", hosts.count("@") + 1, include)
        if slots := hosts.partition("@")[0].partition(":")[2]:
            findings.state("cluster.ranks_per_node", slots.count(",") + 1, include)
    elif not (nodes or options.get("H", "hostfile")):
        findings.default("cluster.nodes", 1, f"{command.origin} has no --hostfile")
    if not gpus:
        findings.adopt("cluster.ranks_per_node", "gpus_per_node")


def _read_agent(options: Options, findings: Findings) -> None:
    restarts = options.get_abbreviated("max-restarts", 5)
    findings.count("stack.max_restarts", restarts, least=0, most=_MOST_RESTARTS)
    backend = options.get("rdzv-backend")
    if backend and (name := findings.text(backend)) and not options.get("standalone"):
        if name.lower() not in ("static", "c10d"):
            backend = replace(backend, assumed=f"{quoted(name)} is taken to act as c10d does")
        if name.lower() != "static" or "stack.rendezvous" not in findings:
            findings.state(
                "stack.rendezvous", name.lower() if name.lower() == "static" else "c10d", backend
            )
    key = "join_timeout" if findings.get("stack.rendezvous") == "c10d" else "timeout"
    conf = options.get("rdzv-conf")
    if conf and (given := re.search(rf"(?:^|[,;])\s*{key}\s*=([^,;]*)", conf.text)):
        is_number = given[1].strip().isdecimal()
        timeout = replace(conf, text=given[1], unknown=None if is_number else conf.unknown)
        findings.timeout("timeouts.rendezvous", timeout)
    elif conf and (other := re.search(r"(?:^|[,;])\s*((?:join_)?timeout)\s*=", conf.text)):
        findings.note(conf.place, f"this rendezvous waits for nodes by {key}, not by {other[1]}.")
    elif conf and "=" not in conf.text:
        findings.text(conf)


def _is_set(flag: Value | None) -> bool:
    return flag is not None and flag.text.lower() in _TRUE
