"""What torch prints, with gloo and torchrun. Checked against the source of torch 2.0 to 2.14."""

from .messages import FORMATS
from .phrases import NO_PATH
from .vocabulary import Circumstance, Sign, Vocabulary

IF_ONLY_SLOW = (
    "If {who} is only slow (loading, tokenising, saving), move that work before "
    "init_process_group or pass it a longer timeout."
)
_CHECK_ADDRESS = (
    "Check that MASTER_ADDR and MASTER_PORT lead to rank 0's node from every node, and read that "
    "node's log."
)
_CHECK_NAME = (
    "Check the name with getent hosts NAME on that node. Add it to /etc/hosts, or give an IP "
    "address as MASTER_ADDR or torchrun's --local-addr.",
    "On Kubernetes a pod's name resolves only through a headless Service, while the pod runs.",
)
_PROGRESS = "last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}"


def wordings(name: str) -> list[str]:
    """Every release's wording of a message."""
    return list(dict.fromkeys(each.template for each in FORMATS if each.name == name))


# In order: messages quote the errors that they wrap, and the first sign in a message decides.
VOCABULARY = Vocabulary(
    Sign("mismatch", "mismatch", "Detected mismatch between collectives", role="wrapper"),
    Sign(
        "gloo_size",
        "mismatch",
        "op.preamble.length <= op.nbytes",
        says="{who} got a message of another size than expected",
    ),
    Sign(
        "loader_shm",
        "shm_exhausted",
        "workers are out of shared memory",
        "caused by insufficient shared memory",
        "is killed by signal: Bus error",
        "unable to write to file </torch_",
        says="{who} had a DataLoader worker run out of shared memory",
        advice=("Give the container more /dev/shm (--shm-size=8g), or use fewer loader workers.",),
    ),
    Sign(
        "oom",
        "oom",
        "CUDA out of memory",
        "cuda.OutOfMemoryError",
        "torch.OutOfMemoryError",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        survivable=True,
    ),
    Sign("unhandled_cuda_error", "cuda_error", "unhandled cuda error", role="wrapper"),
    Sign(
        "cuda_error",
        "cuda_error",
        "CUDA error:",
        "what(): CUDA error:",
        "exception: CUDA error:",
    ),
    Sign(
        "watchdog_stuck",
        "heartbeat_timeout",
        "watchdog got stuck for {seconds} seconds",
        "watchdog got stuck for",
        "Heartbeat monitor timed out",
        "ProcessGroupNCCL watchdog hang",
    ),
    Sign(
        "clients_missing",
        "rendezvous_timeout",
        *wordings("clients_missing"),
        "seconds waiting for clients",
    ),
    Sign(
        "no_server",
        "rendezvous_timeout",
        *wordings("no_server"),
        "The client socket has timed out",
        survivable=True,
        says="{who} waited{length} for the store to come up",
        advice=(_CHECK_ADDRESS,),
    ),
    Sign(
        "no_address",
        "rendezvous_timeout",
        "failed to connect to any network address of ({address},",
        "Error: host not found:",
        survivable=True,
        says="{who} could not reach the store",
        blames_nobody="the store's address is at fault, or its host.",
        advice=(_CHECK_ADDRESS,),
    ),
    Sign("rendezvous_timeout", "rendezvous_timeout", "RendezvousTimeoutError"),
    Sign(
        "name_unknown",
        "setup_error",
        raised_as=(Circumstance("gaierror", "elastic/rendezvous/"),),
        says="A host's name did not resolve for torchrun",
        blames_nobody="a name is at fault, and not a rank.",
        advice=_CHECK_NAME,
    ),
    Sign(
        "store_barrier",
        "rendezvous_timeout",
        "Timed out initializing process group in store based barrier",
    ),
    Sign(
        "store_timeout",
        "store_timeout",
        "Socket Timeout",
        "wait timeout after {timeout_ms}ms, keys: {keys}",
        "wait timeout after {timeout_ms}ms",
        "barrier timeout after {timeout_ms}ms",
        # A FileStore's and a HashStore's.
        "Timeout waiting for key: {_} after {timeout_ms} ms",
        "Error: Wait timeout",
    ),
    Sign(
        "store_warning",
        "store_lost",
        "Failed to check the should dump flag on TCPStore",
        "TCPStore check for dump key",
        "recvValue failed on SocketImpl",
        "recvValueWithTimeout failed on SocketImpl",
        "recvVector failed on SocketImpl",
        "sendBytes failed on SocketImpl",
        "due to an error of type RendezvousConnectionError",
        role="wrapper",
        weak=True,
    ),
    Sign(
        "store_closed",
        "store_lost",
        "ailed to recv, got 0 bytes",
        *(
            f"{lead}: {error}"
            for lead in ("got error", "DistNetworkError", "RuntimeError")
            for error in ("Connection reset by peer", "Broken pipe")
        ),
    ),
    Sign(
        "rendezvous_lost",
        "store_lost",
        "RendezvousConnectionError",
        "The connection to the C10d store has failed",
    ),
    Sign(
        "watchdog_timeout",
        "collective_timeout",
        "Watchdog caught collective operation timeout",
        "collective operation timeout: WorkNCCL",
        "timed out in blocking wait",
        "NCCL timeout in:",
    ),
    Sign("ran_for", "collective_timeout", "ran for {ran_ms} milliseconds before timing out"),
    Sign(
        "gloo_timeout",
        "collective_timeout",
        "Timed out waiting {timeout_ms}ms for {verb} operation",
        "Timed out waiting {timeout_ms}ms for",
        "ms for {verb} operation to complete",
        "Application timeout caused pair closure",
    ),
    Sign("wait_timeout", "collective_timeout", "Operation timed out!"),
    Sign("gloo_refused", "network_error", "connectFullMesh failed", role="wrapper"),
    Sign(
        "gloo_closed",
        "peer_lost",
        "Connection closed by peer",
        "Read error {_}Connection reset by peer",
        "Read error {_}Broken pipe",
        "writev {_}Connection reset by peer",
        "writev {_}Broken pipe",
        "This is typically caused by a remote worker",
    ),
    Sign("remote_error", "peer_lost", "remote process exited", role="wrapper"),
    Sign(
        "monitored_barrier_root",
        "collective_timeout",
        "Rank {ranks} failed to pass monitoredBarrier in {timeout_ms} ms",
        "Ranks {ranks} failed to pass monitoredBarrier in {timeout_ms} ms",
        "failed to pass monitoredBarrier",
        role="wrapper",
    ),
    Sign("system_error", "network_error", "ncclSystemError", role="wrapper"),
    Sign(
        "port_in_use",
        "setup_error",
        "ddress already in use",
        "server socket has failed to listen on any local network address",
        says="{who} found the store's port taken",
        blames_nobody="the log does not say which process holds the port.",
        advice=("Choose another MASTER_PORT, or end the job that still holds this one.",),
    ),
    Sign(
        "invalid_variable",
        "setup_error",
        "Invalid value for environment variable",
        says="{who} had an environment variable with a value that torch cannot read",
        blames_nobody="a setting is at fault, and any rank that has it fails so.",
        advice=(
            "Correct or unset {variable}. torch takes 0 or 1 for a flag, and a whole number "
            "without a unit for a mode or a time.",
        ),
    ),
    Sign(
        "not_initialised",
        "setup_error",
        "process group has not been initialized",
        *wordings("unknown_group"),
        advice=("Call init_process_group on every rank before any other call.",),
    ),
    Sign(
        "loader_killed",
        "killed",
        "is killed by signal: Killed",
        says="{who} had a DataLoader worker killed",
    ),
    # Warnings and echoes.
    Sign(
        "loader_terminated",
        "killed",
        "is killed by signal: Terminated",
        aftermath=True,
        says="{who} had a DataLoader worker ended by SIGTERM",
        advice=("A launcher or a scheduler sends it to every process of a job: read their logs.",),
    ),
    Sign(
        "exit_barrier",
        "store_timeout",
        "Error waiting on exit barrier. Elapsed: {seconds}",
        role="alone",
        weak=True,
        outside=True,
        raised_as=tuple(Circumstance(word, "_exit_barrier") for word in ("Timeout", "timeout")),
        says="One node's torchrun waited{length} in the exit barrier for the others, and left",
        blames_nobody="its own workers had ended, and it does not say which node's had not.",
        advice=(
            "torchrun still exits with 0 after this, so read the other nodes' logs to see whether "
            "they finished.",
            "If they were only slower (saving, evaluating), end the script with barrier().",
        ),
    ),
    Sign(
        "rendezvous_closed",
        "store_lost",
        "RendezvousClosedError",
        outside=True,
        weak=True,
        says="torchrun found the rendezvous closed",
        blames_nobody="another node's torchrun closed it as it ended.",
        advice=(
            "Read the log of the node that ended first. If none did, give the job an --rdzv-id "
            "that no earlier job has used.",
        ),
    ),
    Sign("invalid_usage", "setup_error", "ncclInvalidUsage", role="wrapper", weak=True),
    Sign("internal_error", "network_error", "ncclInternalError", role="wrapper", weak=True),
    Sign(
        "no_address_for_interface",
        "network_error",
        "Unable to find address for",
        weak=True,
    ),
    Sign(
        "id_fetch",
        "store_timeout",
        "[{local}] is setting up {ccl} communicator",
        "cclUniqueId from [0] via c10d",
        role="wrapper",
        weak=True,
        says="{who} waited{length} for the group's NCCL id",
        advice=(
            IF_ONLY_SLOW,
            "The store has the default group's timeout. NCCL_ASYNC_ERROR_HANDLING and a subgroup's "
            "timeout play no part.",
        ),
    ),
    Sign("store_get", "store_timeout", "store->get({_}) got error", role="wrapper", weak=True),
    Sign(
        "store_wait",
        "store_timeout",
        "waitForInput: socket {_}) timed out after {timeout_ms}ms",
        weak=True,
    ),
    Sign(
        "barrier_wait",
        "rendezvous_timeout",
        "Waiting in store based barrier to initialize process group",
        weak=True,
    ),
    Sign(
        "unresolved",
        "rendezvous_timeout",
        "network addresses of ({address}, {port}) cannot be retrieved",
        weak=True,
        stall=True,
        says="The name of the store's host, {peer}, did not resolve",
        blames_nobody="a name is at fault, and not a rank.",
        advice=_CHECK_NAME,
    ),
    Sign(
        "not_a_name",
        "rendezvous_timeout",
        "network addresses of ({_}) cannot be retrieved",
        weak=True,
        stall=True,
        says="The store's address is no host's name, and did not resolve",
        blames_nobody="a setting is at fault, and not a rank.",
        advice=(
            "Set MASTER_ADDR to one host's name. Under Slurm that is the first line of scontrol "
            "show hostnames.",
        ),
    ),
    Sign(
        "store_unreachable",
        "rendezvous_timeout",
        *(
            f"client socket has failed to connect to {{_}} - {error})"
            for error in (*NO_PATH, "Connection refused", "Invalid argument")
        ),
        weak=True,
        stall=True,
        says="{who} kept trying to reach the store",
        blames_nobody="the store's address is at fault, or its host.",
        advice=(_CHECK_ADDRESS,),
    ),
    Sign(
        "dump_signal",
        "collective_timeout",
        "Received a dump signal due to a collective timeout",
        "Received a dump signal from",
        "Received a timeout signal from",
        "Received a global timeout from another rank",
        "Received a global dump signal",
        "Observed flight recorder dump signal from another rank",
        role="wrapper",
        weak=True,
    ),
    Sign(
        "teardown",
        "collective_timeout",
        "Some NCCL operations have failed or timed out",
        "NCCL communicator was aborted on rank {local}",
        role="wrapper",
        weak=True,
    ),
    Sign(
        "work_status",
        "collective_timeout",
        "detected by watchdog at work: {seq},",
        "detected by watchdog at work sequence id: {seq} PG status",
        "Timeout at NCCL work: {seq},",
        weak=True,
    ),
    Sign(
        "monitored_barrier_member",
        "collective_timeout",
        "successfully reached monitoredBarrier",
        role="wrapper",
        weak=True,
    ),
    Sign(
        "monitor_spared",
        "collective_timeout",
        "have terminated the process {_}due to collective timeout",
        weak=True,
    ),
    Sign(
        "stopped",
        "killed",
        "Received {_}death signal",
        "SignalException: Process {pid} got signal",
        role="alone",
        weak=True,
        outside=True,
        advice=(
            "Find out who sent the signal. SIGHUP (1) comes of a closed terminal, even under "
            "nohup: use tmux. SIGTERM (15) is a scheduler's, a container's or a parent script's.",
        ),
    ),
    # Parts that say who, where and how far.
    Sign(
        "prefix",
        None,
        "[PG ID {pg_id} PG GUID {pg} Rank {local}]",
        "[PG {pg} Rank {local}]",
        "[Rank {local}]",
    ),
    Sign("work", None, *wordings("work"), "Work{ccl}(SeqNum={seq}, OpType={op},"),
    Sign("work_timeout", None, "Timeout(ms)={timeout_ms})"),
    Sign(
        "progress",
        None,
        _PROGRESS,
        _PROGRESS.capitalize().replace("nccl", "NCCL"),
        _PROGRESS.replace("NCCL ", ""),
        _PROGRESS.replace("NCCL ", "").replace(", ", ", last started work: {_}, "),
    ),
    Sign("monitor_disabled", None, "monitor thread is disabled, but would", role="wrapper"),
    Sign("own_dump", None, "from this local rank"),
    Sign("dump_sender", None, "from rank {sender} and we will"),
    Sign("async_error", None, "raised the following async exception", role="wrapper"),
    Sign("watchdog_exit", None, "watchdog thread terminated with exception", role="wrapper"),
    Sign("call_failed", None, "NCCL error in:", "NCCL error:", role="wrapper"),
    Sign("last_error", None, "Last error: {next}"),
    Sign("id_key", None, "key-value store by key {key},"),
    Sign("own_call", None, "ranks. Rank {local} is running {_}CollectiveFingerPrint({own}"),
    Sign("other_call", None, "but Rank {other} is running {_}CollectiveFingerPrint({others}"),
    Sign(
        "barrier_count",
        None,
        *(
            f"{who}, {{_}}(world_size={{size}}, {count}={{joined}}, timeout={{timeout}}"
            for who in ("rank: {local}", "rank {local}")
            for count in ("worker_count", "num_workers_joined")
        ),
    ),
    Sign("barrier_done", None, "Completed store-based barrier", role="alone"),
    Sign("desync", None, "[{ranks}] finished collective #{_}but didn't join", role="alone"),
    Sign("left", None, "destroy_process_group() was not called before program exit", role="alone"),
    Sign("root_cause", None, "Root Cause (first observed failure)", role="alone", outside=True),
    Sign(
        "traceback", None, "Traceback (most recent call last)", ".py, line {line}, in", role="alone"
    ),
    # Launchers. What an exit shows depends on its code.
    Sign(
        "torchrun_signal", None, "Sending process {pid} closing signal", role="alone", outside=True
    ),
    Sign(
        "torchrun_failed",
        None,
        "failed (exitcode: {code}) local_rank: {local_rank} (pid: {pid})",
        "failed (exitcode: {code})",
        role="alone",
        outside=True,
    ),
    Sign(
        "torchrun_report",
        None,
        "host : {host} rank : {rank} (local_rank: {local_rank}) {_}exitcode : {code} (pid: {pid})",
        "rank : {rank} (local_rank: {local_rank}) {_}exitcode : {code} (pid: {pid})",
        role="alone",
        outside=True,
    ),
    Sign(
        "torchrun_start",
        None,
        "Setting OMP_NUM_THREADS environment variable for each process",
        role="alone",
        outside=True,
    ),
    Sign("torchrun_restart", None, "will restart worker group", role="alone", outside=True),
    Sign(
        "spawn_failed",
        None,
        "process {local_rank} terminated with signal {signal}",
        "process {local_rank} terminated with exit code {code}",
        "Process {local_rank} terminated with the following error",
        role="alone",
        outside=True,
    ),
)
