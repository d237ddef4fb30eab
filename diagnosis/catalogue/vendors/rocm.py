"""What AMD's runtime and RCCL print. Checked against ROCr's source, and public reports."""

from ..vocabulary import Circumstance, Sign, Vocabulary

_DRIVER = "If it is always the same GPU, look for amdgpu errors on {host} (dmesg -T)."
_KERNEL = "Run with AMD_SERIALIZE_KERNEL=3 to find the kernel that failed."

VOCABULARY = Vocabulary(
    Sign(
        "hip_oom",
        "oom",
        "HIP out of memory",
        "HIP error: out of memory",
        "HIP failure {_}out of memory",
        "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        survivable=True,
    ),
    Sign(
        "hip_ecc",
        "cuda_error",
        raised_as=(Circumstance("HIP error: uncorrectable ECC error"),),
        says="{who} had an uncorrectable ECC error in GPU memory",
        advice=(
            "An ECC error is a fault of the hardware, and not of the script. Look for RAS errors "
            "of amdgpu on {host} (dmesg -T), leave that node out and report it.",
        ),
    ),
    Sign(
        "rocm_memory_fault",
        "cuda_error",
        "Memory access fault by GPU node-{device}",
        role="alone",
        aborts=True,
        says="{who} had a memory access fault on its GPU",
        advice=(_KERNEL, _DRIVER),
    ),
    Sign(
        "rocm_memory_in_use",
        "cuda_error",
        "Memory critical error by agent node-{device}",
        role="alone",
        aborts=True,
        says="{who} could not map memory for its GPU",
        advice=("No kernel failed. Check that the container may map /dev/kfd.", _DRIVER),
    ),
    Sign(
        "rocm_hardware",
        "cuda_error",
        "HW Exception by GPU node-{device}",
        role="alone",
        aborts=True,
        says="A GPU hung or failed, and ROCm aborted the processes that had it open",
        advice=(
            "Look for a GPU reset or RAS errors of amdgpu on {host} (dmesg -T).",
            "If it is always the same GPU, leave that node out and report it.",
        ),
    ),
    Sign(
        "rocm_queue",
        "cuda_error",
        "aborting with error : HSA_STATUS_ERROR",
        role="alone",
        aborts=True,
        says="{who} had a kernel fail on its GPU",
        advice=(_KERNEL, _DRIVER),
    ),
    Sign(
        "rccl_ipc",
        "cuda_error",
        "hipIpcGetMemHandle failed",
        "hipIpcOpenMemHandle failed",
        says="{who} could not share GPU memory with a peer{call}",
        advice=(
            "No kernel failed: ROCm and the host's driver disagree on how to share memory. Try "
            "HSA_ENABLE_IPC_MODE_LEGACY=0, or 1 if it is 0 now.",
            "NCCL_P2P_DISABLE=1 avoids such sharing, at a cost in speed.",
        ),
    ),
    Sign(
        "hip_error",
        "cuda_error",
        ": HIP error:",
        "what(): HIP error:",
        "exception: HIP error:",
        "WARN HIP failure",
        "Last error: HIP failure",
        says="{who} had a HIP error",
        advice=(_KERNEL, _DRIVER),
    ),
)
