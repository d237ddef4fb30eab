"""What NVIDIA's runtime and driver print. The words are those of public reports."""

from ..vocabulary import Circumstance, Sign, Vocabulary

_XID = "Look for Xid errors on {host} (dmesg -T)."
_DRAIN = "Resume from a checkpoint without that node, and report it."

VOCABULARY = Vocabulary(
    Sign(
        "pinned_memory",
        "oom",
        raised_as=(Circumstance("CUDA error: out of memory", "pin_memory"),),
        says="{who} could not pin more host memory",
        advice=(
            "Pin less host memory on {host}: pin_memory=False, fewer loader workers, or less "
            "offloading.",
            "Pinning also needs a CUDA context. If the message names another rank's device, call "
            "torch.cuda.set_device(local_rank) first.",
        ),
    ),
    Sign(
        "driver_left",
        "killed",
        "CUDA error: driver shutting down",
        aftermath=True,
        says="{who} used its GPU while the process was ending",
        advice=("Find out why it was ending: read the lines before, and its launcher's log.",),
    ),
    Sign(
        "ecc",
        "cuda_error",
        "uncorrectable ECC error",
        "cudaErrorECCUncorrectable",
        *(f"NVRM: Xid (PCI:{{_}}): {xid}," for xid in (48, 94, 95)),
        says="{who} had an uncorrectable ECC error in GPU memory",
        advice=(f"An ECC error is a fault of the hardware, and not of the script. {_DRAIN}", _XID),
    ),
    Sign(
        "nvlink",
        "cuda_error",
        "uncorrectable NVLink error",
        "peer GPU memory over nvlink or a hardware error",
        "NVRM: Xid (PCI:{_}): 74,",
        says="{who} had an error on NVLink",
        spreads="the link's other end may be at fault",
        advice=(
            f"This is most often the hardware. {_XID} Check its links with nvidia-smi nvlink -e.",
            _DRAIN,
        ),
    ),
    Sign(
        "gpu_lost",
        "cuda_error",
        "GPU has fallen off the bus",
        "of waiting for RPC response from GPU",
        "Unable to determine the device handle for",
        says="A GPU no longer answered its driver",
        advice=(f"This is a fault of the hardware, and not of the script. {_DRAIN}", _XID),
    ),
    Sign("illegal_access", "cuda_error", "an illegal memory access was encountered"),
    Sign("device_assert", "cuda_error", "device-side assert triggered"),
    Sign(
        "launch_failure",
        "cuda_error",
        "unspecified launch failure",
        spreads="a kernel that gives up waiting for a peer, as DeepEP's do, fails in that way too",
    ),
)
