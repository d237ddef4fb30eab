"""What DeepEP prints when its own timers expire. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

_ADVICE = (
    "DeepEP gives up long before torch's timeout. While it hangs, see where {who} is: py-spy dump "
    "--pid PID. Compiling, loading or saving on one rank is enough.",
    "If every rank was in the call, check the RDMA network with DeepEP's own tests.",
)

VOCABULARY = Vocabulary(
    Sign(
        "deepep_timeout",
        "collective_timeout",
        "DeepEP error: timeout",
        "DeepEP error: CPU recv timeout",
        "Dispatch CPU wait",
        says="{who} waited{length} for a peer in DeepEP",
        advice=_ADVICE,
    ),
    # The kernel then traps, which every later CUDA call on that rank reports.
    Sign(
        "deepep_kernel_timeout",
        "collective_timeout",
        "DeepEP timeout check failed: rank = {local},",
        "DeepEP timeout for {_}, rank {local},",
        "DeepEP timeout check failed",
        *(
            f"DeepEP {kernel} {{wait}}timeout"
            for kernel in (
                "dispatch",
                "combine",
                "RDMA sender",
                "hybrid",
                "notify",
                "NVLink barrier",
                "Gin barrier",
                "PP send",
                "PP recv",
            )
        ),
        survivable=True,
        echoes=("launch_failure", "cuda_error", "unhandled_cuda_error"),
        says="{who} waited{length} for a peer in a kernel of DeepEP",
        advice=_ADVICE,
    ),
)
