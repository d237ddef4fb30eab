"""What SGLang prints when a scheduler stops. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

_STACKS = "Compare the schedulers' stacks while it hangs: py-spy dump --pid PID."

VOCABULARY = Vocabulary(
    Sign(
        "sglang_watchdog",
        "collective_timeout",
        "atchdog timeout (self.watchdog_timeout={seconds}",
        survivable=True,
        says="{who} spent{length} in one batch, until SGLang's watchdog fired",
        advice=(
            _STACKS,
            "If a batch may take that long, as when it compiles, raise --watchdog-timeout.",
        ),
    ),
    Sign(
        "sglang_loading",
        "collective_timeout",
        "TP rank {worker} could finish the model loading, but there are other ranks",
        says="{who} waited{length} for the others to load the model",
    ),
    Sign(
        "sglang_unhealthy",
        "collective_timeout",
        "Health check failed. Server couldn't get a response from detokenizer",
        weak=True,
        stall=True,
        says="SGLang's schedulers stopped answering its health checks",
        blames_nobody="the server does not say which scheduler holds up the rest.",
        advice=(_STACKS,),
    ),
    Sign(
        "sglang_scheduler_died",
        "killed",
        "scheduler is dead. Please check",
        "scheduler died during initialization",
        outside=True,
        aftermath=True,
        says="A scheduler of SGLang died as it started",
        blames_nobody="the server names the first that it finds dead, counting within its node.",
        advice=(
            "Read that scheduler's last lines. If it said nothing and its exit code is -9, look "
            "for the kernel's OOM killer (dmesg -T).",
        ),
    ),
    Sign(
        "sglang_child_failed",
        "killed",
        "Received sigquit from a child process",
        "Received SIGQUIT from a child process",
        "It usually means one child failed",
        role="alone",
        outside=True,
        weak=True,
        says="SGLang shut down, as one of its processes had failed",
        advice=("Read that process's last lines, which come before this one.",),
    ),
    # With pipeline stages, a place in the tensor parallel group is no rank.
    prefix=r"\[[\d-]{10} [\d:.]{8,12}(?: DP\d+)? TP(?P<worker>\d{1,5})(?: EP\d+)?\]",
    progress=r"Decode batch|Prefill batch|server is fired up",
)
