"""What NVIDIA's runtime and driver print. The words are those of public reports."""

from ..vocabulary import Sign, Vocabulary

_XID = "Look for Xid errors on {host} (dmesg -T)."
_DRAIN = "Resume from a checkpoint without that node, and report it."

VOCABULARY = Vocabulary(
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
        blames_writer="its GPU reported the error, though the link's other end may be at fault.",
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
    Sign("launch_failure", "cuda_error", "unspecified launch failure"),
)
