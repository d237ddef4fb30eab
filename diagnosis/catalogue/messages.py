"""The catalogue of what torch, NCCL, gloo and the launchers print, by torch release."""

from dataclasses import dataclass
from functools import cache

from hangsim.scenarios.pytorch.versions import release


@dataclass(frozen=True)
class Format:
    """One wording of a message, from the release `since` until the next format of its name."""

    name: str
    since: str
    template: str
    exception: str | None = None
    """The class that Python shows for it, if it is raised."""


_STORE = "torch.distributed.DistStoreError"
_NETWORK = "torch.distributed.DistNetworkError"
_BACKEND = "torch.distributed.DistBackendError"
_RUNTIME = "RuntimeError"
_GLOO = "[../third_party/gloo/gloo/transport/tcp/"
_ID_FETCH = (
    "[{rank}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
    "key-value store by key '{key}', but store->get('{key}') got error: {error}. This may indicate "
    "a possible application crash on rank 0 or a network set up issue."
)
_STORE_BARRIER = "Timed out initializing process group in store based barrier on rank"
_NO_SERVER = "The client socket has timed out after %s while trying to connect to ({host}, {port})."
_CALL_FAILED = "NCCL error in: {source}, {error}"
_SHM = "Error while creating shared memory segment /dev/shm/nccl-{segment} (size {size})"
_REFUSED = "returned Connection refused, exceeded error retry count"
_REFUSED_BY = f"connect to {{address}} {_REFUSED} after 35 attempts"
_CUDA = (
    "CUDA error: {error}\nCUDA kernel errors might be asynchronously reported at some other API "
    "call, so the stacktrace below might be incorrect.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
_OOM = "CUDA out of memory. Tried to allocate {size}."
_CHECK_LOGS = "Check the logs of the remote worker before reporting an error."
_NOT_INITIALISED = (
    "Default process group has not been initialized, please make sure to call init_process_group."
)
_CHILD_FAILED = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
_REPORT = (
    f"\n{'=' * 60}\ntrain.py FAILED\n{'-' * 60}\nFailures:\n{{others}}\n{'-' * 60}\n"
    f"Root Cause (first observed failure):\n{{first}}\n{'=' * 60}"
)
_WORKER = (
    "[{index}]:\n  time      : {time}\n  host      : {host}\n"
    "  rank      : {rank} (local_rank: {local_rank})\n  exitcode  : {code} (pid: {pid})%s\n"
    "  error_file: <N/A>\n  traceback : {traceback}"
)

CUDA_ERRORS = {
    "assert": "device-side assert triggered",
    "ecc": "uncorrectable ECC error encountered",
    "illegal_access": "an illegal memory access was encountered",
}
"""CUDA's words for each kind of `cuda_error` that the format of that name can show."""

FORMATS = (
    # The store.
    Format("store_timeout", "2.0", "Socket Timeout", _RUNTIME),
    Format("store_timeout", "2.2", "Socket Timeout", _STORE),
    Format("store_timeout", "2.5", "wait timeout after {timeout_ms}ms, keys: {keys}", _STORE),
    Format("store_closed", "2.0", "Connection reset by peer", _RUNTIME),
    Format("store_closed", "2.2", "Connection reset by peer", _NETWORK),
    Format("store_closed", "2.5", "failed to recv, got 0 bytes", _NETWORK),
    Format(
        "store_closed",
        "2.8",
        "Failed to recv, got 0 bytes. Connection was likely closed. "
        "Did the remote server shutdown or crash?",
        _NETWORK,
    ),
    Format(
        "clients_missing",
        "2.0",
        "Timed out after {seconds} seconds waiting for clients. {joined}/{size} clients joined.",
        _STORE,
    ),
    Format("no_server", "2.0", _NO_SERVER % "{timeout_s}s", "TimeoutError"),
    Format("no_server", "2.2", _NO_SERVER % "{timeout_s}s", _NETWORK),
    Format("no_server", "2.5", _NO_SERVER % "{timeout_ms}ms", _NETWORK),
    Format(
        "store_barrier",
        "2.0",
        _STORE_BARRIER + ": {rank}, for key: {key} (world_size={size}, worker_count={joined}, "
        "timeout={timeout})",
        _RUNTIME,
    ),
    Format(
        "store_barrier",
        "2.2",
        _STORE_BARRIER + " {rank}, for key: {key} (world_size={size}, "
        "num_workers_joined={joined}, timeout={timeout})",
        _STORE,
    ),
    Format(
        "store_barrier",
        "2.4",
        _STORE_BARRIER + " {rank}, for key: {key} (world_size={size}, "
        "num_workers_joined={joined}, timeout={timeout} error={error})",
        _STORE,
    ),
    Format("not_initialised", "2.0", _NOT_INITIALISED, _RUNTIME),
    Format("not_initialised", "2.2", _NOT_INITIALISED, "ValueError"),
    Format("unknown_group", "2.0", "Invalid process group specified", "ValueError"),
    # ProcessGroupNCCL. Its ranks count within the group.
    Format("prefix", "2.0", "[Rank {rank}] "),
    Format("prefix", "2.3", "[PG {pg} Rank {rank}] "),
    Format("prefix", "2.4", "[PG {pg}{spaced_description} Rank {rank}] "),
    Format("prefix", "2.5", "[PG ID {pg_id} PG GUID {pg}{description} Rank {rank}] "),
    Format("id_fetch", "2.0", _ID_FETCH, _RUNTIME),
    Format("id_fetch", "2.2", _ID_FETCH, _BACKEND),
    Format("work", "2.0", "WorkNCCL(SeqNum={seq}, OpType={op}, Timeout(ms)={timeout_ms})"),
    Format(
        "work",
        "2.1",
        "WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={numel_in}, NumelOut={numel_out}, "
        "Timeout(ms)={timeout_ms})",
    ),
    Format(
        "watchdog_timeout",
        "2.0",
        "[Rank {rank}] Watchdog caught collective operation timeout: {work} "
        "ran for {ran_ms} milliseconds before timing out.",
        _BACKEND,
    ),
    Format(
        "async_error",
        "2.0",
        "[Rank {rank}] Collective {work} raised the following async exception: NCCL error: {error}",
        _BACKEND,
    ),
    Format(
        "work_status",
        "2.4",
        "{prefix}Exception (either an error or timeout) detected by watchdog at work: {seq}, "
        "last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.",
    ),
    Format(
        "work_status",
        "2.7",
        "{prefix} failure detected by watchdog at work sequence id: {seq} PG status: "
        "last enqueued work: {enqueued}, last completed work: {completed}",
    ),
    Format(
        "work_status",
        "2.13",
        "{prefix} failure detected by watchdog at work sequence id: {seq} PG status: "
        "last enqueued work: {enqueued}, last started work: -1, last completed work: {completed}",
    ),
    Format(
        "operations_failed",
        "2.0",
        "Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA "
        "kernels, subsequent GPU operations might run on corrupted/incomplete data.",
    ),
    Format(
        "process_down", "2.0", "To avoid data inconsistency, we are taking the entire process down."
    ),
    Format("watchdog_exit", "2.0", "{error}"),
    Format(
        "watchdog_exit", "2.1", "{prefix}NCCL watchdog thread terminated with exception: {error}"
    ),
    Format(
        "watchdog_exit",
        "2.3",
        "{prefix}Process group watchdog thread terminated with exception: {error}",
    ),
    Format(
        "terminate",
        "2.0",
        "terminate called after throwing an instance of 'std::runtime_error'\n  what():  {error}",
    ),
    Format(
        "terminate",
        "2.2",
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        "  what():  {error}",
    ),
    Format(
        "communicator_aborted", "2.0", "NCCL communicator was aborted on rank {rank}. ", _BACKEND
    ),
    Format(
        "watchdog_stuck",
        "2.2",
        "{prefix}ProcessGroupNCCL's watchdog got stuck for {seconds} seconds without making "
        "progress in monitoring enqueued collectives. This typically indicates a NCCL/CUDA API "
        "hang blocking the watchdog, and could be triggered by another thread holding the GIL "
        "inside a CUDA api, or other deadlock-prone behaviors.",
    ),
    Format(
        "dump_signal",
        "2.2",
        "{prefix}Received a dump signal due to a collective timeout from {sender} and we will try "
        "our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        "last completed NCCL work: {completed}.",
    ),
    Format(
        "monitor_abort",
        "2.2",
        "{prefix}Terminating the process after attempting to dump debug info, due to {reason}.",
    ),
    Format(
        "monitor_disabled",
        "2.5",
        "{prefix}ProcessGroupNCCL monitor thread is disabled, but would have terminated the "
        "processafter attempting to dump debug info, due to {reason}.",
    ),
    Format("invalid_variable", "2.0", "Invalid value for environment variable: {name}", _RUNTIME),
    Format("not_an_int", "2.0", "invalid literal for int() with base 10: {value!r}", "ValueError"),
    Format("nonblocking_timeout", "2.0", "NCCL timeout in: {source}", _BACKEND),
    Format("call_failed", "2.0", _CALL_FAILED, _BACKEND),
    Format(
        "unhandled_cuda_error",
        "2.0",
        "NCCL Error 1: unhandled cuda error",
        _RUNTIME,
    ),
    Format(
        "unhandled_cuda_error",
        "2.1",
        "NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        _RUNTIME,
    ),
    # NCCL itself: the `error` of the formats above.
    Format(
        "system_error",
        "2.0",
        "unhandled system error, NCCL version {nccl}\nncclSystemError: System call (e.g. socket, "
        "malloc) or external library call failed or device error. \nLast error:\n{warning}",
    ),
    Format(
        "system_error",
        "2.1",
        "unhandled system error (run with NCCL_DEBUG=INFO for details), NCCL version {nccl}\n"
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or "
        "device error. \nLast error:\n{warning}",
    ),
    Format(
        "remote_error",
        "2.0",
        "remote process exited or there was a network error, NCCL version {nccl}\n"
        "ncclRemoteError: A call failed possibly due to a network error or a remote process "
        "exiting prematurely.\nLast error:\n{warning}",
    ),
    Format(
        "invalid_usage",
        "2.0",
        "invalid usage (run with NCCL_DEBUG=WARN for details), NCCL version {nccl}\n"
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
        "Last error:\n{warning}",
    ),
    Format(
        "no_algorithm",
        "2.7",
        "Error : no algorithm/protocol available for function {function} with datatype ncclInt8. "
        "NCCL_ALGO was set to {algorithm}.",
    ),
    Format("shm_full", "2.0", _SHM),
    Format("shm_full", "2.7", _SHM + ", error: No space left on device (28)"),
    Format("socket_closed", "2.0", "socketProgress: Connection closed by remote peer {address}"),
    Format("socket_refused", "2.0", "Net : Connect to {address} failed : Connection refused"),
    # These retry on the socket that was refused, to which Linux answers ECONNABORTED.
    Format(
        "socket_refused",
        "2.1",
        "socketStartConnect: Connect to {address} failed : Software caused connection abort",
    ),
    Format("socket_refused", "2.7", f"socketPollConnect: connect {_REFUSED} (35)"),
    Format("socket_refused", "2.8", f"socketPollConnect: {_REFUSED_BY}"),
    Format("socket_refused", "2.12", f"ncclOsSocketPollConnect: {_REFUSED_BY}"),
    Format(
        "ib_completion",
        "2.0",
        "NET/IB : Got completion from peer {address} with error 12, opcode 0, len 0, "
        "vendor err 129",
    ),
    Format(
        "ib_completion",
        "2.3",
        "NET/IB : Got completion from peer {address} with status=12 opcode=0 len=0 "
        "vendor err 129 (Send)",
    ),
    # The script.
    Format("injected_error", "2.0", "hangsim: injected error", _RUNTIME),
    Format("disk_full", "2.0", "[Errno 28] No space left on device", "OSError"),
    Format("interrupt", "2.0", "KeyboardInterrupt"),
    Format("death_signal", "2.0", "Received {number} death signal, shutting down workers"),
    # The device.
    Format("cuda_error", "2.0", _CUDA, _RUNTIME),
    Format("cuda_error", "2.8", _CUDA, "torch.AcceleratorError"),
    Format("oom", "2.0", _OOM, "torch.cuda.OutOfMemoryError"),
    Format("oom", "2.4", _OOM, "torch.OutOfMemoryError"),
    # gloo.
    Format(
        "gloo_timeout",
        "2.0",
        _GLOO + "unbound_buffer.cc:{line}] "
        "Timed out waiting {timeout_ms}ms for {verb} operation to complete",
        _RUNTIME,
    ),
    Format(
        "gloo_closed",
        "2.0",
        _GLOO + "pair.cc:534] Connection closed by peer [{host}]:{port}",
        _RUNTIME,
    ),
    Format(
        "gloo_closed",
        "2.13",
        _GLOO + "pair.cc:553] Connection closed by peer [{host}]:{port}. "
        "This is typically caused by a remote worker crashing. " + _CHECK_LOGS,
        _RUNTIME,
    ),
    Format(
        "gloo_refused",
        "2.0",
        "Gloo connectFullMesh failed with " + _GLOO + "pair.cc:152] timed out connecting: "
        "SO_ERROR: Connection refused, remote=[{host}]:{port}",
        _RUNTIME,
    ),
    Format(
        "gloo_size",
        "2.0",
        "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n  what():  "
        "[enforce fail at ../third_party/gloo/gloo/transport/tcp/pair.cc:456] "
        "op.preamble.length <= op.nbytes. {sent} vs {room}",
    ),
    Format(
        "monitored_barrier_root",
        "2.0",
        "[Rank 0]: Rank {rank} failed to pass monitoredBarrier in {timeout_ms} ms\n"
        " Original exception: \n{error}",
        _RUNTIME,
    ),
    Format(
        "monitored_barrier_all",
        "2.0",
        "[Rank 0]: Ranks {ranks} failed to pass monitoredBarrier in {timeout_ms} ms",
        _RUNTIME,
    ),
    Format(
        "monitored_barrier_member",
        "2.0",
        "Rank {rank} successfully reached monitoredBarrier, but received errors while waiting for "
        "send/recv from rank 0. Please check rank 0 logs for faulty rank.\n"
        " Original exception: \n{error}",
        _RUNTIME,
    ),
    Format(
        "fingerprint",
        "2.0",
        "CollectiveFingerPrint(SequenceNumber={seq}, OpType={op}, TensorShape=[{numel}], "
        "TensorDtypes={dtype})",
    ),
    Format(
        "mismatch",
        "2.0",
        "Detected mismatch between collectives on ranks. Rank {rank} is running collective: "
        "{own}, but Rank {other} is running collective: {others}.",
        _RUNTIME,
    ),
    # Launchers.
    Format("torchrun_signal", "2.0", "Sending process {pid} closing signal SIGTERM"),
    Format(
        "torchrun_failed",
        "2.0",
        "failed (exitcode: {code}) local_rank: {local_rank} (pid: {pid}) of binary: python",
    ),
    Format("torchrun_report", "2.0", _REPORT, _CHILD_FAILED),
    Format("torchrun_worker", "2.0", _WORKER % ""),
    Format("torchrun_worker", "2.12", _WORKER % " {signal_name}"),
    Format(
        "rendezvous_timeout",
        "2.0",
        "",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
    ),
    Format(
        "rendezvous_lost",
        "2.0",
        "The connection to the C10d store has failed. See inner exception for details.",
        "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError",
    ),
    Format("exit_barrier", "2.0", "Error waiting on exit barrier. Elapsed: {seconds} seconds"),
    Format("deepspeed_kill", "2.0", "Killing subprocess {pid}"),
    Format("deepspeed_failed", "2.0", "['python', 'train.py'] exits with return code = {code}"),
    Format("srun_waited", "2.0", "srun: First task exited {seconds}s ago"),
    Format("srun_failed", "2.0", "srun: error: {host}: task {rank}: {how}"),
    Format(
        "time_limit",
        "2.0",
        "slurmstepd: error: *** JOB 1 ON {host} CANCELLED AT {time} DUE TO TIME LIMIT ***",
    ),
)


def render(name: str, torch: str, /, **fields: object) -> str:
    """A message in the words of one torch release. Fields that it does not use are ignored."""
    wording = wording_of(name, torch)
    if wording is None:
        raise LookupError(f"torch {torch} has no message {name!r}")
    return wording.template.format(**fields)


@cache
def wording_of(name: str, torch: str) -> Format | None:
    """The format that a release uses, or None if it prints no such message."""
    known = (
        each for each in FORMATS if each.name == name and release(each.since) <= release(torch)
    )
    return max(known, key=lambda each: release(each.since), default=None)
