"""What to try after each kind of failure, and what to collect where the logs cannot tell."""

import re

from ..result import Diagnosis

_STACK = "While it hangs, see where {who} is: py-spy dump --pid PID."
_LONGER = (
    "If {who} is only slow (loading, tokenising, saving), move that work before "
    "init_process_group or pass it a longer timeout."
)
_DETAIL = "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL: it raises at the first call that differs."
_SAME_CALLS = (
    "Look for a collective that not every rank makes: under `if rank == 0`, after uneven "
    "batches, or for parameters that only some ranks use."
)
_HOST_MEMORY = "Look for the kernel's OOM killer on that node (dmesg -T), or a container's limit."
_RECORDER = (
    "Collect Flight Recorder dumps (TORCH_NCCL_TRACE_BUFFER_SIZE=2000 "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1), and diagnose them with the logs."
)
_EVERY_RANK = "Collect every node's log, or each rank's own: torchrun --log-dir DIR --tee 3."
_MONITOR = (
    "TORCH_NCCL_ENABLE_MONITORING is off, so torch's monitor did not end the process. Set it to 1."
)
_VARIABLE = re.compile(r"environment variable:? (\w{1,80})")
_NO_RANK_TO_FIND = {"no_algorithm", "invalid_variable", "node_failure", "preempted", "requeued"}

# A message's own remedies come before its symptom's.
_BY_SIGN = {
    "loader_shm": [
        "Give the container more /dev/shm (--shm-size=8g), or use fewer loader workers."
    ],
    "port_in_use": ["Choose another MASTER_PORT, or end the job that still holds this one."],
    "duplicate_gpu": ["Call torch.cuda.set_device(local_rank) before the first collective."],
    "not_initialised": ["Call init_process_group on every rank before any other call."],
    "no_algorithm": [
        "Unset NCCL_ALGO and NCCL_PROTO, or allow Ring too: NCCL_ALGO=Tree,Ring. Only all_reduce "
        "has a tree, and from NCCL 2.24 the other collectives do not fall back."
    ],
    "invalid_variable": [
        "Correct or unset {variable}. torch takes 0 or 1 for a flag, and a whole number without a "
        "unit for a mode or a time."
    ],
    "node_failure": [
        "Find the node in srun's \"Node failure on\" or in slurmctld's log: the CANCELLED line "
        "names only the node that printed it. Resubmit with --exclude=NODE, and report the node."
    ],
    "preempted": [
        "Resume from a checkpoint under sbatch --requeue, or use a partition or QOS that is not "
        "preempted."
    ],
    "requeued": [
        "See why with sacct --duplicates -j JOB: a preemption, a failed node or scontrol requeue. "
        "The job starts again, so let it resume from a checkpoint."
    ],
    "task_failure": ["Find the first task that srun reports, and read the end of its own log."],
    "socket_refused": [
        "Nothing listened at that address. Find out whether {who} had ended, and why.",
        "After a restart it may be the last attempt's, from an old NCCL id in the store: use the "
        "c10d rendezvous with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1.",
        "If the address is not the peer's, or a firewall rejects it, set NCCL_SOCKET_IFNAME.",
    ],
    "time_limit": [
        "If the job was still training, ask for more time. If not, it hung where no timer runs: "
        "py-spy dump --pid PID on each rank shows where."
    ],
    "ib_completion": [
        "Check the links of both nodes (ibstat). For a link that only flaps, raise NCCL_IB_TIMEOUT."
    ],
    "id_fetch": [
        _LONGER,
        "The store has the default group's timeout. NCCL_ASYNC_ERROR_HANDLING and a subgroup's "
        "timeout play no part.",
    ],
    "no_server": [
        "Check that MASTER_ADDR and MASTER_PORT lead to rank 0's node from every node, and read "
        "that node's log."
    ],
}
_BY_SYMPTOM = {
    "collective_timeout": [
        _STACK,
        _LONGER + " A group from new_group needs its own: it does not inherit one.",
    ],
    "store_timeout": [_STACK, _LONGER],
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
        "If it is always the same GPU, look for Xid errors on its node (dmesg -T).",
    ],
    "oom": ["Lower the GPU memory that {who} needs. A longer timeout changes nothing."],
    "mismatch": [_SAME_CALLS],
    "killed": [_HOST_MEMORY],
    "setup_error": ["Check each rank's RANK, WORLD_SIZE, MASTER_ADDR and device."],
    "user_error": ["Mend the error that {who} raised. The rest only followed from it."],
}
_TO_COLLECT = {
    "network_error": ["Run with NCCL_DEBUG=INFO, and collect the logs of both ends."],
}


def next_steps(diagnosis: Diagnosis, *, knows_world: bool) -> list[str]:
    if diagnosis.symptom is None:
        return [
            "If the job hangs without a word, see where each rank is: py-spy dump --pid PID.",
            _EVERY_RANK,
        ]
    own = (steps for sign, steps in _BY_SIGN.items() if sign in diagnosis.signs)
    steps = next(own, None) if diagnosis.symptom != "store_lost" else None
    steps = steps or _BY_SYMPTOM[diagnosis.symptom]
    if diagnosis.cause in ("mismatch", "cycle"):
        steps = [_SAME_CALLS] + [_DETAIL] * ("mismatch" not in diagnosis.signs)
    if not diagnosis.culprits and _NO_RANK_TO_FIND.isdisjoint(diagnosis.signs):
        if diagnosis.symptom == "collective_timeout":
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
    return [step.format(who=who, variable=variable) for step in steps]
