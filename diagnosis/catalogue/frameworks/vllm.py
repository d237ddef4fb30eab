"""What vLLM prints when a worker stops. Checked against its source, and public reports."""

from ..vocabulary import Circumstance, Sign, Vocabulary

_STACKS = "Compare the workers' stacks while it hangs: py-spy dump --pid PID."
_UNNAMED = "the engine does not say which worker it waited for."
_LONGER = (
    "If a step may take that long, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, or in old releases "
    "VLLM_ENGINE_ITERATION_TIMEOUT_S."
)
_NOT_STARTED = "the workers had not started."

VOCABULARY = Vocabulary(
    Sign(
        "vllm_timeout",
        "collective_timeout",
        "RPC call to {_} timed out",
        "Error: RPC call to {_} timed out",
        "Engine iteration timed out",
        echoes=("TimeoutError", "CancelledError", "vllm_queue_timeout"),
        says="The engine of vLLM waited{length} for its workers",
        advice=(_STACKS, _LONGER),
    ),
    Sign(
        "vllm_queue_timeout",
        "collective_timeout",
        raised_as=(Circumstance("TimeoutError", "shm_broadcast.py"),),
        says="A process of vLLM waited{length} for a message from another",
        advice=(_STACKS, _LONGER),
    ),
    Sign(
        "vllm_start_timeout",
        "rendezvous_timeout",
        "Timed out waiting for engine core processes to start",
        "Did not receive response from front-end process",
        "Cannot provide a placement group",
        says="The processes of vLLM did not all start in time",
        blames_nobody=_NOT_STARTED,
        advice=(
            "Check that every node started, with the same address, and has the GPUs asked for.",
        ),
    ),
    Sign(
        "vllm_worker_died",
        "killed",
        "Worker proc VllmWorker-{rank} died unexpectedly",
        "died unexpectedly, shutting down",
        "died unexpectedly (exit code:",
        outside=True,
        unexplained=True,
        says="A process of vLLM died",
        advice=(
            "Read that process's last lines. If it said nothing, look for the kernel's OOM killer "
            "on {host} (dmesg -T).",
        ),
    ),
    Sign(
        "vllm_no_block",
        "collective_timeout",
        "No available shared memory broadcast block found",
        "No available block found in {_} second",
        weak=True,
        stall=True,
        says="The engine of vLLM kept waiting for its workers",
        blames_nobody=_UNNAMED,
        advice=(_STACKS,),
    ),
    Sign(
        "vllm_unplaced",
        "rendezvous_timeout",
        "Waiting for creating a placement group",
        weak=True,
        stall=True,
        says="The engine of vLLM kept waiting for Ray to place its workers",
        blames_nobody=_NOT_STARTED,
        advice=(
            "Compare what it asks for with ray status. Set VLLM_HOST_IP to the address that Ray "
            "has for each node.",
        ),
    ),
    Sign(
        "vllm_engines_missing",
        "rendezvous_timeout",
        "remote core engine proc(s) to",
        weak=True,
        stall=True,
        says="The server of vLLM kept waiting for its engines to start",
        blames_nobody=_NOT_STARTED,
        advice=("Check that every node started, with the same --data-parallel-address.",),
    ),
    # With pipeline stages or replicas, a place in the tensor parallel group is no rank.
    prefix=r"\((?:VllmWorker rank=|Worker_TP)(?P<worker>\d{1,5})(?:_EP\d+)? pid=",
    progress=r"generation throughput: (?!0\.0 )|Application startup complete",
)
