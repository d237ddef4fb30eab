"""Made-up logs in the words of NCCL's, torch's and Slurm's source, and the advice that fits."""

import pytest

from hangsim.diagnosis import classify, render
from hangsim.diagnosis.postmortem.logs.transcript import Transcript

USAGE = (
    "invalid usage (run with NCCL_DEBUG=WARN for details), NCCL version 2.30.7\nncclInvalidUsage"
)
REMOTE = "remote process exited or there was a network error, NCCL version 2.28.9\nncclRemoteError"
SYSTEM = "unhandled system error, NCCL version 2.21.5\nncclSystemError"
PEER = "10.0.0.2<4242>"
RETRIED = "exceeded error retry count after 35 attempts"
NO_ALGORITHM = (
    "Error : no algorithm/protocol available for function Broadcast with datatype ncclInt8. "
    "NCCL_ALGO was set to Tree."
)
BAD_VARIABLE = "RuntimeError: Invalid value for environment variable: TORCH_NCCL_BLOCKING_WAIT"
PREFIX = "[rank1]:[E314 10:30:00.123456789 ProcessGroupNCCL.cpp:616] [PG ID 0 PG GUID 0 Rank 1] "
MONITOR_OFF = (
    f"{PREFIX}ProcessGroupNCCL monitor thread is disabled, but would have terminated the process"
    "after attempting to dump debug info, due to "
)


def nccl(kind, warning):
    lead = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93,"
    return f"{lead} {kind}: A call failed.\nLast error:\n{warning}"


def raised(error, ranks=(1,)):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 80, in <module>']
    return [f"[rank{rank}]: {line}" for rank in ranks for line in lines + error.splitlines()]


def cancelled(why):
    return f"slurmstepd: error: *** STEP 7.0 ON gpu-a CANCELLED AT 2026-03-14T10:30:00 {why} ***"


def advice(diagnosis):
    return " ".join(diagnosis.next_steps)


@pytest.mark.parametrize("ranks", [(2,), range(4)], ids=["one rank", "all"])
@pytest.mark.parametrize(
    ("error", "variable"),
    [(nccl(USAGE, NO_ALGORITHM), "NCCL_ALGO"), (BAD_VARIABLE, "TORCH_NCCL_BLOCKING_WAIT")],
    ids=["algorithm", "variable"],
)
def test_bad_setting_is_named_and_is_no_ranks_fault(diagnosed, error, variable, ranks):
    diagnosis = diagnosed(*raised(error, ranks))

    assert (classify(error), diagnosis.symptom) == ("setup_error", "setup_error")
    assert diagnosis.culprits == []
    assert variable in advice(diagnosis)
    assert "MASTER_ADDR" not in advice(diagnosis)
    assert "Collect" not in advice(diagnosis)


@pytest.mark.parametrize(
    "warning",
    [
        "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
        "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to "
        "enable this configuration.",
    ],
)
def test_ranks_on_one_gpu_are_told_to_set_their_device(diagnosed, warning):
    diagnosis = diagnosed(*raised(nccl(USAGE, warning)))
    assert (diagnosis.symptom, "set_device" in advice(diagnosis)) == ("setup_error", True)


def test_truncated_message_is_a_mismatch_that_blames_neither_end(diagnosed):
    warning = f"NET/Socket : peer {PEER} message truncated : receiving 4096 bytes instead of 2048."
    diagnosis = diagnosed(*raised(nccl(USAGE, warning)))
    assert (diagnosis.symptom, diagnosis.culprits) == ("mismatch", [])


@pytest.mark.parametrize(
    ("kind", "warning"),
    [
        (REMOTE, f"Net : Connect to {PEER} failed : No route to host"),
        (REMOTE, "socketStartConnect: exceeded timeouts (3)"),
        (
            REMOTE,
            "socketPollConnect: connect returned No route to host, exceeded error retry count",
        ),
        (REMOTE, f"socketPollConnect: connect to {PEER} returned No route to host, {RETRIED}"),
        (
            REMOTE,
            f"ncclOsSocketPollConnect: connect to {PEER} returned Connection timed out, {RETRIED}",
        ),
        (SYSTEM, f"socketStartConnect: connect to {PEER} failed : Network is unreachable"),
        (
            SYSTEM,
            f"socketStartConnect: Connect to {PEER} failed : Software caused connection abort",
        ),
    ],
)
def test_peer_that_cannot_be_reached_is_the_networks_fault(diagnosed, kind, warning):
    diagnosis = diagnosed(*raised(nccl(kind, warning)))

    assert (classify(nccl(kind, warning)), diagnosis.symptom) == ("network_error",) * 2
    assert diagnosis.culprits == []
    assert "NCCL_SOCKET_IFNAME" in advice(diagnosis)
    assert "OOM" not in advice(diagnosis)


@pytest.mark.parametrize(
    "warning",
    [
        f"Net : Connect to {PEER} failed : Connection refused",
        "socketStartConnect: exceeded retries (20000)",
        "socketPollConnect: connect returned Connection refused, exceeded error retry count (35)",
        f"socketPollConnect: connect to {PEER} returned Connection refused, {RETRIED}",
    ],
)
def test_refusal_is_a_peer_that_has_gone_or_an_old_address(diagnosed, warning):
    diagnosis = diagnosed(*raised(nccl(REMOTE, warning)))

    assert (diagnosis.symptom, "refused" in diagnosis.explanation) == ("peer_lost", True)
    assert "restart" in advice(diagnosis)
    assert "NCCL_SOCKET_IFNAME" in advice(diagnosis)


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ("2.0", f"Net : Connect to {PEER} failed : Connection refused"),
        ("2.6", f"socketStartConnect: Connect to {PEER} failed : Software caused connection abort"),
        (
            "2.7",
            "socketPollConnect: connect returned Connection refused, "
            "exceeded error retry count (35)",
        ),
        ("2.11", f"socketPollConnect: connect to {PEER} returned Connection refused, {RETRIED}"),
        (
            "2.12",
            f"ncclOsSocketPollConnect: connect to {PEER} returned Connection refused, {RETRIED}",
        ),
    ],
)
def test_refusal_is_printed_as_each_releases_nccl_prints_it(torch, words):
    assert render("socket_refused", torch, address=PEER) == words


def test_torchrun_names_the_signal_from_2_12():
    fields = dict.fromkeys(("index", "time", "host", "rank", "local_rank", "pid", "traceback"), 0)
    reports = [
        render("torchrun_worker", torch, code=-9, signal_name=" (SIGKILL)", **fields)
        for torch in ("2.11", "2.12")
    ]
    assert ["(SIGKILL)" in report for report in reports] == [False, True]


@pytest.mark.parametrize(
    ("why", "told", "way_out"),
    [
        ("DUE TO TIME LIMIT", "ended the job", "more time"),
        ("DUE TO PREEMPTION", "preempted", "checkpoint"),
        ("DUE TO JOB REQUEUE", "requeued", "sacct"),
        ("DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", "node", "--exclude"),
        ("DUE TO TASK FAILURE", "task", "first task"),
    ],
)
def test_slurms_reasons_each_get_their_own_advice(diagnosed, why, told, way_out):
    diagnosis = diagnosed(cancelled(why), "srun: error: gpu-a: task 0: Terminated")

    assert (diagnosis.symptom, diagnosis.culprits) == ("killed", [])
    assert told in diagnosis.explanation
    assert way_out in advice(diagnosis)
    assert "OOM" not in advice(diagnosis)
    assert ("more time" in advice(diagnosis)) == ("TIME LIMIT" in why)


def test_error_is_the_failure_before_a_preemption_and_an_echo_after_it(diagnosed):
    lost = raised(nccl(REMOTE, f"socketProgress: Connection closed by remote peer {PEER}"))
    preempted = cancelled("DUE TO PREEMPTION")

    assert diagnosed(*lost, preempted).symptom == "peer_lost"
    assert diagnosed(preempted, *lost).symptom == "killed"
    assert diagnosed(*lost, "srun: error: Node failure on gpu-b").symptom == "killed"


def test_task_that_failed_is_the_culprit_of_the_cancellation_that_follows(diagnosed):
    diagnosis = diagnosed(*raised("ValueError: no data"), cancelled("DUE TO TASK FAILURE"))
    assert (diagnosis.symptom, diagnosis.culprits) == ("user_error", [1])


@pytest.mark.parametrize(
    ("reason", "symptom"),
    [
        ("ProcessGroupNCCL watchdog hang.", "heartbeat_timeout"),
        ("collective timeout or exception.", "collective_timeout"),
    ],
)
def test_monitor_that_is_off_is_why_the_job_lived_on(diagnosed, reason, symptom):
    diagnosis = diagnosed(MONITOR_OFF + reason)

    assert diagnosis.symptom == symptom
    assert "TORCH_NCCL_ENABLE_MONITORING" in advice(diagnosis)


@pytest.mark.parametrize("started", ["-1", "41 (_ALLGATHER_BASE)"])
def test_counts_are_read_around_the_last_started_work(started):
    line = (
        f"{PREFIX} failure detected by watchdog at work sequence id: 41 PG status: last enqueued "
        f"work: 43, last started work: {started}, last completed work: 40\n"
    )
    (transcript := Transcript()).read("job.out", None, iter([line.encode()]))

    [sighting] = transcript.sightings
    assert (sighting.number("enqueued"), sighting.number("completed")) == (43, 40)


def test_monitors_complaint_about_the_store_is_only_a_warning(diagnosed):
    warning = (
        f'{PREFIX}TCPStore check for dump key "exception_dump" failed (store unavailable, not '
        "absent key). Cannot detect remote dump signals. A rank exiting outside NCCL without "
        "broadcasting is a separate case. Error: Failed to recv, got 0 bytes."
    )
    timeout = "RuntimeError: Timed out waiting 30000ms for recv operation to complete"

    assert diagnosed(warning).symptom == "store_lost"
    diagnosis = diagnosed(warning, *raised(timeout))
    assert (diagnosis.symptom, diagnosis.echoes) == ("collective_timeout", [])
