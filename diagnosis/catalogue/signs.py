"""The catalogue, read backwards: the phrases by which a message is known, and what each shows.

A phrase is a template of the catalogue, or a part of one, so that a message which was cut short or
cut into is still known. Phrases match `squeezed` text, where line breaks no longer matter.
"""

import re
from typing import Literal

from hangsim.scenarios import Symptom

from .messages import FORMATS
from .phrases import Phrase, squeezed


class Sign:
    """One kind of message, or one part of a message."""

    def __init__(
        self,
        name: str,
        symptom: Symptom | None,
        *templates: str,
        role: Literal["part", "wrapper", "alone"] = "part",
        weak: bool = False,
    ) -> None:
        self.name = name
        self.symptom = symptom
        self.phrases = tuple(map(Phrase, templates))
        self.role = role
        """A wrapper quotes another error, maybe lines later. A launcher's lines stand alone."""
        self.weak = weak
        """Whether it is only a warning or an echo, unless it is raised."""


def _worded(name: str) -> list[str]:
    """Every release's wording of a message."""
    return list(dict.fromkeys(each.template for each in FORMATS if each.name == name))


_PROGRESS = "last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}"
_NO_PATH = ("No route to host", "Connection timed out", "Network is unreachable")

SCHEDULER_ENDS = ("time_limit", "preempted", "requeued")
"""The signs of a job that was ended for the scheduler's own reasons, whatever state it was in."""

# Of the signs in one message the first here decides: messages quote the errors that they wrap.
SIGNS = (
    Sign("mismatch", "mismatch", "Detected mismatch between collectives", role="wrapper"),
    Sign("gloo_size", "mismatch", "op.preamble.length <= op.nbytes"),
    Sign("nccl_size", "mismatch", "message truncated : receiving"),
    Sign(
        "shm_full",
        "shm_exhausted",
        "shared memory segment /dev/shm",
        "failed to extend /dev/shm/nccl",
        "unable to allocate shared memory",
    ),
    Sign(
        "loader_shm",
        "shm_exhausted",
        "workers are out of shared memory",
        "caused by insufficient shared memory",
        "is killed by signal: Bus error",
        "unable to write to file </torch_",
    ),
    Sign(
        "oom",
        "oom",
        "CUDA out of memory",
        "HIP out of memory",
        "cuda.OutOfMemoryError",
        "torch.OutOfMemoryError",
        "CUDA error: out of memory",
        "Cuda failure {_}out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
    ),
    Sign("illegal_access", "cuda_error", "an illegal memory access was encountered"),
    Sign("ecc", "cuda_error", "uncorrectable ECC error"),
    Sign("unhandled_cuda_error", "cuda_error", "unhandled cuda error", role="wrapper"),
    Sign(
        "cuda_error",
        "cuda_error",
        "CUDA error:",
        "device-side assert triggered",
        "unspecified launch failure",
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
        *_worded("clients_missing"),
        "seconds waiting for clients",
    ),
    Sign(
        "no_server",
        "rendezvous_timeout",
        *_worded("no_server"),
        "The client socket has timed out",
    ),
    Sign("rendezvous_timeout", "rendezvous_timeout", "RendezvousTimeoutError"),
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
    Sign("rendezvous_lost", "store_lost", "RendezvousConnectionError"),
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
    Sign(
        "ib_completion",
        "network_error",
        "NET/IB : Got completion from peer {address}",
        "NET/IB : Got completion",
    ),
    Sign(
        "unreachable",
        "network_error",
        *(f"returned {error}, exceeded error retry count" for error in _NO_PATH),
        *(f"onnect to {{_}}> failed : {error}" for error in _NO_PATH),
        "Connect: exceeded timeouts",
    ),
    Sign(
        "socket_refused",
        "peer_lost",
        "returned Connection refused, exceeded error retry count",
        "Net : Connect to {_}> failed : Connection refused",
        "Connect: exceeded retries",
    ),
    Sign("gloo_refused", "network_error", "connectFullMesh failed", role="wrapper"),
    Sign(
        "socket_closed",
        "peer_lost",
        "Connection closed by remote peer",
    ),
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
    ),
    Sign(
        "duplicate_gpu",
        "setup_error",
        "Duplicate GPU detected",
        "Multiple Ranks are using the same GPU",
    ),
    Sign("no_algorithm", "setup_error", "no algorithm/protocol available"),
    Sign("invalid_variable", "setup_error", "Invalid value for environment variable"),
    Sign(
        "not_initialised",
        "setup_error",
        "process group has not been initialized",
        *_worded("unknown_group"),
    ),
    Sign("loader_killed", "killed", "is killed by signal: Killed"),
    Sign("time_limit", "killed", "DUE TO TIME LIMIT", role="alone"),
    Sign("preempted", "killed", "DUE TO PREEMPTION", role="alone"),
    Sign("requeued", "killed", "DUE TO JOB REQUEUE", role="alone"),
    Sign("node_failure", "killed", "DUE TO NODE FAILURE", "error: Node failure on", role="alone"),
    Sign(
        "host_oom",
        "killed",
        "oom-kill event",
        "oom_kill event",
        "Out of memory: Killed process",
        "Reason: OOMKilled",
        "killed due to the node running low on memory",
        role="alone",
    ),
    # Warnings and echoes.
    Sign("invalid_usage", "setup_error", "ncclInvalidUsage", role="wrapper", weak=True),
    Sign("internal_error", "network_error", "ncclInternalError", role="wrapper", weak=True),
    Sign(
        "no_interface",
        "network_error",
        "socketStartConnect: Connect to {address}",
        "Connect: connect to {address}",
        "Bootstrap : no socket interface found",
        "Unable to find address for",
        weak=True,
    ),
    Sign(
        "id_fetch",
        "store_timeout",
        "[{local}] is setting up NCCL communicator",
        "ncclUniqueId from [0] via c10d",
        role="wrapper",
        weak=True,
    ),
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
    Sign("task_failure", "killed", "DUE TO TASK FAILURE", role="alone", weak=True),
    Sign(
        "stopped",
        "killed",
        "Received {_}death signal",
        "SignalException: Process {pid} got signal",
        "*** JOB {_} CANCELLED AT",
        "*** STEP {_} CANCELLED AT",
        "A worker died or was killed while executing a task",
        role="alone",
        weak=True,
    ),
    # Parts that say who, where and how far.
    Sign(
        "prefix",
        None,
        "[PG ID {pg_id} PG GUID {pg} Rank {local}]",
        "[PG {pg} Rank {local}]",
        "[Rank {local}]",
    ),
    Sign("work", None, *_worded("work"), "WorkNCCL(SeqNum={seq}, OpType={op},"),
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
    Sign(
        "traceback", None, "Traceback (most recent call last)", ".py, line {line}, in", role="alone"
    ),
    # Launchers. What an exit shows depends on its code.
    Sign("torchrun_signal", None, "Sending process {pid} closing signal", role="alone"),
    Sign(
        "torchrun_failed",
        None,
        "failed (exitcode: {code}) local_rank: {local_rank} (pid: {pid})",
        "failed (exitcode: {code})",
        role="alone",
    ),
    Sign(
        "torchrun_report",
        None,
        "rank : {rank} (local_rank: {local_rank}) {_}exitcode : {code} (pid: {pid})",
        role="alone",
    ),
    Sign("torchrun_restart", None, "will restart worker group", role="alone"),
    Sign("deepspeed_kill", None, *_worded("deepspeed_kill"), role="alone"),
    Sign("deepspeed_failed", None, "exits with return code = {code}", role="alone"),
    Sign(
        "srun_failed",
        None,
        "srun: error: {host}: task {ranks}: {how}",
        "srun: error: {host}: tasks {ranks}: {how}",
        role="alone",
    ),
    Sign(
        "spawn_failed",
        None,
        "process {local_rank} terminated with signal {signal}",
        "process {local_rank} terminated with exit code {code}",
        "Process {local_rank} terminated with the following error",
        role="alone",
    ),
    Sign(
        "mpirun_failed",
        None,
        "noticed that process rank {rank} with PID {_}exited on signal {signal_number}",
        role="alone",
    ),
)

_SIGKILL = re.compile(r"failed\(exitcode:-9\)|returncode=-9|task\d+:Killed")


def classify(text: str) -> Symptom | None:
    """The symptom that one error message shows, or None if it is nothing that the stack prints."""
    text = squeezed(text)
    for sign in SIGNS:
        phrases = sign.phrases if sign.symptom and not sign.weak else ()
        if any(phrase.anchor in text and phrase.pattern.search(text) for phrase in phrases):
            return sign.symptom
    return "killed" if _SIGKILL.search(text) else None
