"""What to try after each kind of failure, and what to collect where the logs cannot tell."""

import re

from hangsim.diagnosis.catalogue.pytorch import IF_ONLY_SLOW
from hangsim.diagnosis.catalogue.signs import SIGNS

from ..result import Diagnosis, Hint

_STACK = "While it hangs, see where {who} is: py-spy dump --pid PID."
_DETAIL = "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL: it raises at the first call that differs."
_SAME_CALLS = (
    "Look for a collective that not every rank makes: under `if rank == 0`, after uneven "
    "batches, or for parameters that only some ranks use."
)
_ONE_RANKS_CALL = (
    "Look for a collective that only one rank makes, as under `if rank == 0`: a barrier, a logged "
    "metric, a checkpoint. Or that rank had one more batch than the others."
)
_HOST_MEMORY = "Look for the kernel's OOM killer on {host} (dmesg -T), or a container's limit."
_RECORDER = (
    "Collect Flight Recorder dumps (TORCH_NCCL_TRACE_BUFFER_SIZE=2000 "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1), and diagnose them with the logs."
)
_EVERY_RANK = "Collect every node's log, or each rank's own: torchrun --log-dir DIR --tee 3."
_MONITOR = (
    "TORCH_NCCL_ENABLE_MONITORING is off, so torch's monitor did not end the process. Set it to 1."
)
_VARIABLE = re.compile(r"environment variable:? (\w{1,80})")

_BY_HINT: dict[Hint, list[str]] = {
    "first_collective": [
        "Every rank entered the very first collective and none finished it, so suspect the links "
        "and not the script. Try NCCL_P2P_DISABLE=1. If that helps, turn off PCIe ACS or the "
        "IOMMU.",
        "Between nodes, try NCCL_IB_DISABLE=1 and set NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows "
        "which links are used.",
    ],
    "one_call_ahead": [
        _ONE_RANKS_CALL,
        "If the others were only busy, py-spy dump --pid PID on one of them shows where.",
    ],
    "stuck_gpu": [
        "Look for a CUDA error in the log of {who}, and for Xid errors on its node (dmesg -T)."
    ],
    "crashed": [
        "Native code crashed. Run with PYTHONFAULTHANDLER=1, which prints the stack where it does."
    ],
    "aborted": [
        "A process aborts itself, and nearly always says why first: read the end of its own log.",
        _EVERY_RANK,
    ],
    "bus_error": [
        "Check that /dev/shm is not full (df -h /dev/shm), and that no mapped file was changed."
    ],
    "terminated": [
        "SIGTERM comes from a scheduler, a container's runtime or a launcher: read their logs."
    ],
}
# For the messages that have no advice of their own in the catalogue.
_BY_SYMPTOM = {
    "collective_timeout": [
        _STACK,
        IF_ONLY_SLOW + " A group from new_group needs its own: it does not inherit one.",
    ],
    "store_timeout": [_STACK, IF_ONLY_SLOW],
    "rendezvous_timeout": [
        "Check that every node started, with the same address, port and world size."
    ],
    "store_lost": [
        "Read the end of the first node's log: why it ended is the real failure.",
        "If rank 0 simply finished first, end the script with barrier() and "
        "destroy_process_group().",
    ],
    "heartbeat_timeout": [
        "Look for a long CUDA call or a held GIL on {who}: py-spy dump --native --pid PID.",
        "If that is expected, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC. The group's timeout plays no "
        "part.",
    ],
    "peer_lost": ["Find out why {who} ended: an early return, or a signal.", _HOST_MEMORY],
    "network_error": [
        "Set NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME for gloo) to an interface that all nodes share."
    ],
    "shm_exhausted": [
        "Give the container more /dev/shm: --shm-size=1g, or a Memory emptyDir on Kubernetes. "
        "NCCL takes some for each rank and each group, even with NCCL_SHM_DISABLE=1."
    ],
    "cuda_error": [
        "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel that failed.",
        "If it is always the same GPU, look for Xid errors on {host} (dmesg -T).",
    ],
    "oom": ["Lower the GPU memory that {who} needs. A longer timeout changes nothing."],
    "mismatch": [_SAME_CALLS],
    "killed": [_HOST_MEMORY],
    "setup_error": ["Check each rank's RANK, WORLD_SIZE, MASTER_ADDR and device."],
    "user_error": ["Mend the error that {who} raised. The rest only followed from it."],
}
# What the dumps lacked. The advice of the logs' own messages still stands.
_FOR_DUMPS: dict[Hint | None, list[str]] = {
    "all_enqueued": [
        "Run with TORCH_NCCL_ENABLE_TIMING=1: the dumps then show whose GPU never began the call.",
        "Look for Xid errors on each node (dmesg -T), and check the links (ibstat).",
    ],
    "no_dump": [
        "Diagnose the dumps together with every node's log: a launcher's shows which rank ended "
        "first, and a victim's shows that it was waiting."
    ],
}
_TO_COLLECT = {
    "network_error": ["Run with NCCL_DEBUG=INFO, and collect the logs of both ends."],
}


def next_steps(diagnosis: Diagnosis, hint: Hint | None, *, knows_world: bool) -> list[str]:
    if diagnosis.symptom is None:
        return [
            "If the job hangs without a word, see where each rank is: py-spy dump --pid PID.",
            _EVERY_RANK,
        ]
    if hint == "maybe_ahead":
        return [*next_steps(diagnosis, None, knows_world=knows_world), _ONE_RANKS_CALL]
    shown = [s for s in SIGNS if s.name in diagnosis.signs and s.symptom == diagnosis.symptom]
    # A line that was repeated during the wait says why it lasted.
    advised = (
        [s.advice for s in shown if s.advice and s.stall is stall] for stall in (True, False)
    )
    own = list(dict.fromkeys(step for found in advised if found for step in found[0]))
    steps = own or _BY_SYMPTOM[diagnosis.symptom]
    if hint in _FOR_DUMPS:
        steps = own + _FOR_DUMPS[hint]
    elif hint:
        steps = _BY_HINT[hint]
    elif diagnosis.cause in ("mismatch", "cycle") and not own:
        steps = [_SAME_CALLS] + [_DETAIL] * ("mismatch" not in diagnosis.signs)
    if not (diagnosis.culprits or hint or any(sign.blames_nobody for sign in shown)):
        if diagnosis.symptom == "collective_timeout" and not own:
            gloo = diagnosis.backend == "gloo"
            steps = ["While it hangs, compare the ranks' stacks: py-spy dump --pid PID."]
            steps += [_EVERY_RANK, _DETAIL] if gloo else [_EVERY_RANK, _RECORDER]
        else:
            steps = steps + _TO_COLLECT.get(diagnosis.symptom, [_EVERY_RANK])
        if not knows_world and diagnosis.symptom in ("collective_timeout", "peer_lost"):
            steps = ["Give --world-size N, so that silent ranks can be counted.", *steps]
    who = "each culprit" if diagnosis.culprits else "the rank"
    if len(diagnosis.culprits) == 1:
        who = f"rank {diagnosis.culprits[0]}"
    named = (match[1] for each in diagnosis.evidence if (match := _VARIABLE.search(each.text)))
    variable = next(named, "the variable that the message names")
    steps = steps + [_MONITOR] * ("monitor_disabled" in diagnosis.signs)
    host = ", ".join(diagnosis.hosts) or "that node"
    return [step.format(who=who, variable=variable, host=host) for step in steps]
