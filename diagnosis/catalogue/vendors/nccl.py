"""What NCCL prints, and RCCL after it. Checked against NCCL's source, and public reports."""

from ..phrases import NO_PATH
from ..vocabulary import Sign, Vocabulary

_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME to an interface that all nodes share, and let its ports through the "
    "firewall."
)

VOCABULARY = Vocabulary(
    Sign(
        "nccl_size",
        "mismatch",
        "message truncated : receiving",
        "Message truncated : received",
        "collective mismatch error",
        says="{who} got a message of another size than expected{call}",
        advice=(
            "Look for a collective that the ranks call in different orders or with different "
            "sizes. TORCH_DISTRIBUTED_DEBUG=DETAIL raises at the first.",
            "Check that every node has the same NCCL release and the same NCCL_ variables.",
        ),
    ),
    Sign("nccl_mismatch", "mismatch", "Mismatched collective detected"),
    Sign(
        "nccl_versions",
        "setup_error",
        "Mismatched NCCL version detected",
        "NCCL version mismatch with remote peer",
        says="{who} found a peer with another release of NCCL",
        blames_nobody="the nodes' installations differ.",
        advice=("Install the same torch and NCCL on every node.",),
    ),
    Sign(
        "shm_full",
        "shm_exhausted",
        "shared memory segment /dev/shm",
        "failed to extend /dev/shm/nccl",
        "unable to allocate shared memory",
    ),
    Sign(
        "nccl_oom",
        "oom",
        "Cuda failure {_}out of memory",
        "Failed to CUDA calloc",
        "Failed to CUDA malloc",
        survivable=True,
        says="{who} had no GPU memory left for NCCL's own buffers{call}",
        advice=(
            "NCCL allocates outside torch's cache, at a group's first use. Leave it room on {who}: "
            "call torch.cuda.empty_cache() first, or use each group once before the model fills "
            "the GPU.",
            "Check that no other process holds that GPU (nvidia-smi).",
        ),
    ),
    Sign(
        "nvls",
        "cuda_error",
        "transport/nvls.cc:{line} NCCL WARN Cuda failure",
        "Failed to bind NVLink SHARP (NVLS) Multicast memory",
        survivable=True,
        says="{who} could not set up multicast over NVLink",
        advice=(
            "No kernel failed. Check nvidia-fabricmanager and the NVSwitches on {host}. "
            "NCCL_NVLS_ENABLE=0 does without multicast, at a cost in speed.",
        ),
    ),
    Sign(
        "ib_completion",
        "network_error",
        "Got completion from peer {address}",
        "NET/IB : Got completion",
        says="{who} got no answer over InfiniBand from {peer}{call}",
        advice=(
            "Check the links of both nodes (ibstat). For a link that only flaps, raise "
            "NCCL_IB_TIMEOUT.",
        ),
    ),
    Sign(
        "ib_event",
        "network_error",
        "NET/IB : {_}async fatal event",
        "Got async event : port error",
        "Got async event : local catastrophic error",
        "Got non-fatal async event: port error",
        "NET/IB: Got CQE with error",
        survivable=True,
        says="An InfiniBand adapter reported an error",
        advice=("Check the adapter and its cable on {host} (ibstat, dmesg -T).",),
    ),
    Sign(
        "ib_register",
        "network_error",
        "Call to ibv_reg_mr{_}failed",
        "Call to ibv_create_{_}failed",
        survivable=True,
        says="{who} could not pin memory for InfiniBand",
        advice=(
            "Raise the limit on locked memory on {host}: ulimit -l unlimited, or Docker's --ulimit "
            "memlock=-1.",
        ),
    ),
    Sign(
        "ib_connect",
        "network_error",
        "Call to ibv_modify_qp failed with error",
        "Call to ibv_modify_qp failed with {errno} Connection timed out",
        survivable=True,
        says="{who} could not connect over InfiniBand",
        advice=(
            "Check that NCCL_IB_HCA and NCCL_IB_GID_INDEX choose adapters that reach each other.",
        ),
    ),
    Sign(
        "unreachable",
        "network_error",
        *(f"returned {error}, exceeded error retry count" for error in NO_PATH),
        *(f"onnect to {{_}}> failed : {error}" for error in NO_PATH),
        *(f"onnect to {{_}}> failed with error {error}" for error in NO_PATH),
        *(f"Call to recv from {{_}}> failed : {error}" for error in NO_PATH),
        *(f"> returned {{errno}}({error})" for error in NO_PATH),
        "Connect: exceeded timeouts",
        survivable=True,
        says="{who} could not reach {peer}{call}",
        advice=(_INTERFACE,),
    ),
    Sign(
        "unreachable_yet",
        "network_error",
        *(f"returned {error}, retrying" for error in NO_PATH),
        stall=True,
        says="{who} kept trying to reach {peer}",
        advice=(_INTERFACE,),
    ),
    Sign(
        "socket_refused",
        "peer_lost",
        "returned Connection refused, exceeded error retry count",
        "Net : Connect to {_}> failed : Connection refused",
        "Connect: exceeded retries",
        says="{who} had a connection to a peer refused{call}",
        advice=(
            "Nothing listened at that address. Find out whether {who} had ended, and why.",
            "After a restart it may be the last attempt's, from an old NCCL id in the store: use "
            "the c10d rendezvous with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1.",
            "If the address is not the peer's, or a firewall rejects it, set NCCL_SOCKET_IFNAME.",
        ),
    ),
    Sign("socket_closed", "peer_lost", "Connection closed by remote peer"),
    Sign(
        "duplicate_gpu",
        "setup_error",
        "Duplicate GPU detected",
        "Multiple Ranks are using the same GPU",
        says="{who} shared a GPU with another rank",
        advice=("Call torch.cuda.set_device(local_rank) before the first collective.",),
    ),
    Sign(
        "no_algorithm",
        "setup_error",
        "no algorithm/protocol available",
        says="{who} found no NCCL algorithm that its settings allow{call}",
        blames_nobody="a setting is at fault, and any rank that has it fails so.",
        advice=(
            "Unset NCCL_ALGO and NCCL_PROTO, or allow Ring too: NCCL_ALGO=Tree,Ring. Only "
            "all_reduce has a tree, and from NCCL 2.24 the other collectives do not fall back.",
        ),
    ),
    Sign(
        "no_interface",
        "network_error",
        "socketStartConnect: Connect to {address}",
        "Connect: connect to {address}",
        "Bootstrap : no socket interface found",
        weak=True,
    ),
    Sign("nccl_warning", None, "NCCL WARN"),
    Sign(
        "dialled",
        None,
        "Connect to {address}<",
        "connect to {address}<",
        "Call to recv from {address}<",
    ),
    prefix=r"(?<![\w.-])(?P<host>[\w.-]{1,80}):(?P<writer_pid>\d{1,9}):\d{1,9} \[\d{1,3}\] ",
)
