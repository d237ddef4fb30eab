"""What the kernel, a shell, Kubernetes and Python say of a process's memory and its death."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "host_memory",
        "oom",
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "[Errno 12] Cannot allocate memory",
        "unable to mmap {_}Cannot allocate memory (12)",
        "std::bad_alloc",
        "ArrayMemoryError",
        "WARN Failed to malloc",
        "Failed to CUDA host alloc",
        survivable=True,
        says="{who} ran out of host memory",
        advice=(
            "Lower the host memory that the ranks on {host} need (loader workers, offloading, a "
            "model loaded once for each rank), or ask for more. The GPU's memory plays no part.",
        ),
    ),
    Sign(
        "host_oom",
        "killed",
        "oom-kill event",
        "oom_kill event",
        "Out of memory: Killed process",
        "out of memory: Killed process",
        "Reason: OOMKilled",
        "The node was low on resource: memory",
        "exceeded memory limit ({_}), being killed",
        role="alone",
        outside=True,
        says="A process was killed for the host memory that it used",
    ),
    Sign(
        "evicted",
        "killed",
        "The node was low on resource:",
        role="alone",
        outside=True,
        says="Kubernetes evicted a pod",
        blames_nobody="it does not say which ranks ran in that pod.",
        advice=("Use less of the resource that it names, or request it in the pod's spec.",),
    ),
    Sign(
        "shell_killed",
        "killed",
        *(
            f"{script}: line {{line}}: {{pid}} Killed {{_}}{program}"
            for script in ("slurm_script", "")
            for program in ("python", "torchrun", "deepspeed", "accelerate")
        ),
        role="alone",
        outside=True,
        weak=True,
        says="The shell saw its command ended by SIGKILL",
    ),
    Sign(
        "stacks_dumped",
        "heartbeat_timeout",
        "Timeout ({timeout}{_})! {_}Thread 0x0000",
        role="alone",
        weak=True,
        stall=True,
        says="Python's faulthandler saw no progress{length}",
        blames_nobody="the ranks that wait for a stuck one make no progress either.",
        advice=("Compare the stacks that it printed, and look for the rank that is elsewhere.",),
    ),
    Sign(
        "crashed",
        "killed",
        "Fatal Python error: Segmentation fault",
        "Fatal Python error: Aborted",
        "Fatal Python error: Bus error",
        "Segmentation fault (core dumped)",
        "Bus error (core dumped)",
        role="alone",
        weak=True,
        says="A process crashed",
        advice=(
            "Run with PYTHONFAULTHANDLER=1, which prints the stack of a process that crashes.",
        ),
    ),
    prefix=r"^[A-Z][a-z]{2} [ \d]\d [\d:]{8} (?P<host>[\w.-]{1,80}) kernel: ",
)
