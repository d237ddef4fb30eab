"""Made-up logs in the shapes of torch 2.0 to 2.13. Each is built so that its culprit is known."""

import pytest

from hangsim.diagnosis.postmortem import diagnose
from hangsim.scenarios import ScenarioError

TRAINING = [f"step {step} | loss 2.{step}" for step in range(5)]
OOM = "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 79 GiB)"
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/"
GLOO_TIMEOUT = (
    f"{GLOO}unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete"
)
GLOO_CLOSED = f"{GLOO}pair.cc:534] Connection closed by peer [10.0.0.2]:4242"
AGENT = "torch/distributed/elastic/multiprocessing/api.py:897]"


def header(rank, at="10:30:00"):
    return f"[rank{rank}]:[E314 {at}.123456789 ProcessGroupNCCL.cpp:616] "


def caught(local, seq=41, op="ALLREDUCE", numel=1024, ran=600_020):
    return (
        f"[Rank {local}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) ran for {ran} "
        "milliseconds before timing out."
    )


def timeout(rank, local=None, group="0 PG GUID 0(default_pg)", at="10:30:00", seq=41, **work):
    local = rank if local is None else local
    return (
        f"{header(rank, at)}{caught(local, seq, ran=600_020 + rank, **work)}\n{header(rank, at)}"
        f"[PG ID {group} Rank {local}] Exception (either an error or timeout) detected by watchdog "
        f"at work: {seq}, last enqueued NCCL work: {seq}, last completed NCCL work: {seq - 1}."
    )


def timeouts(*ranks, **options):
    return [timeout(rank, **options) for rank in ranks]


def old_timeout(local, **work):
    return f"[E ProcessGroupNCCL.cpp:475] {caught(local, **work)}"


def dump_signal(rank, enqueued, completed):
    return (
        f"{header(rank, '10:30:01')}[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump "
        "signal due to a collective timeout from  rank 1 and we will try our best to dump the "
        f"debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}."
    )


def raised(rank, error, call=None):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 80, in <module>']
    lines += [f'  File "/env/torch/distributed/distributed_c10d.py", line 9, in {call}'] * bool(
        call
    )
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "\n".join(prefix + line for line in [*lines, *error.splitlines()])


def id_fetch(rank, local, key="0", error="Socket Timeout"):
    return raised(
        rank,
        f"torch.distributed.DistBackendError: [{local}] is setting up NCCL communicator and "
        f"retrieving ncclUniqueId from [0] via c10d key-value store by key '{key}', but "
        f"store->get('{key}') got error: {error}",
    )


def torchrun(local, code, *, rank=None, signalled=3, at="10:31:00"):
    lines = [
        f"W0314 {at}.100000 77 {AGENT} Sending process {900 + each} closing signal SIGTERM"
        for each in range(signalled)
    ]
    lines.append(
        f"E0314 {at}.900000 77 {AGENT} failed (exitcode: {code}) local_rank: {local} (pid: 555) "
        "of binary: python"
    )
    if rank is not None:
        lines += [
            raised(None, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
            "Root Cause (first observed failure):\n[0]:\n  host      : gpu-b",
            f"  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: 555)",
        ]
    return "\n".join(lines)


def barrier(rank, joined, verb="Timed out initializing process group in store based barrier on"):
    return (
        f"{verb} rank: {rank}, for key: store_based_barrier_key:1 "
        f"(world_size=4, worker_count={joined}, timeout=0:30:00)"
    )


def differs(rank, own, other, others):
    return raised(
        rank,
        f"RuntimeError: Detected mismatch between collectives on ranks. Rank {rank} is running "
        f"collective: CollectiveFingerPrint({own}), but Rank {other} is running collective: "
        f"CollectiveFingerPrint({others}).",
    )


ALL_REDUCE = "SequenceNumber=7, OpType=ALLREDUCE, TensorShape=[4, 2], TensorDtypes=Float"
BROADCAST = "SequenceNumber=7, OpType=BROADCAST, TensorShape=[1], TensorDtypes=Long"
GARBLED = "SequenceNumber=0OpType=REDUCE"
TP = "3 PG GUID 9"
WAITING = "Waiting in store based barrier to initialize process group for"

CASES = {
    # Silence.
    "the rank that did not time out": (timeouts(0, 1, 3), "collective_timeout", [2]),
    "not torchrun's root cause": (
        [*timeouts(1, 2, 3), torchrun(1, -6, rank=1)], "collective_timeout", [0]),
    "the last rank, known from the launcher's count": (
        [*timeouts(0, 1, 2), torchrun(1, -6)], "collective_timeout", [3]),
    "the last rank, known from the job's own words": (
        ["args: world_size=4, lr=3e-4", *timeouts(0, 1, 2)], "collective_timeout", [3]),
    "nobody, when the last rank may not exist": (timeouts(0, 1, 2), "collective_timeout", []),
    "nobody, from one pasted line": (timeouts(5), "collective_timeout", []),
    "nobody, from one line of rank 1": (timeouts(1), "collective_timeout", []),
    "nobody, from a few pasted lines": (timeouts(0, 3, 4, 7), "collective_timeout", []),
    "nobody, from one node's ranks": (timeouts(*range(8, 16)), "collective_timeout", []),
    "the gap in one node's ranks": (
        timeouts(8, 9, 10, 12, 13, 14, 15), "collective_timeout", [11]),
    "nobody, when Ray has folded lines": (
        [*timeouts(0, 1), timeout(3) + " [repeated 4x across cluster]"], "collective_timeout", []),
    "nobody, when an error has lost its rank": (
        [*timeouts(0, 1, 3), "ran for 600999 milliseconds before timing out."],
        "collective_timeout", []),
    "nobody, when the silent rank's traceback breaks off": (
        [*timeouts(0, 1, 3), raised(2, "")], "collective_timeout", []),
    "not a rank whose line another cut in two": (
        [timeout(0), header(1) + caught(1)[:20] + header(3) + caught(3), caught(1)[20:]],
        "collective_timeout", [2]),
    "the rank that came after the others gave up": (
        [*timeouts(0, 1, 3), timeout(2, at="10:45:00")], "collective_timeout", [2]),
    "on gloo, not the victim that saw a closed connection": (
        [raised(0, GLOO_CLOSED), raised(1, GLOO_TIMEOUT), raised(3, GLOO_TIMEOUT)],
        "collective_timeout", [2]),
    "nobody, when gloo's errors have no ranks": (
        [raised(None, GLOO_TIMEOUT)] * 3 + [torchrun(1, 1, rank=1)], "collective_timeout", []),
    "nobody, when the waits are transfers": (
        timeouts(0, 1, 3, op="RECV"), "collective_timeout", []),
    # Counts, and torch's own names.
    "the rank that had enqueued less": (
        [timeout(1), dump_signal(6, 40, 40), dump_signal(7, 41, 40)], "collective_timeout", [6]),
    "the same, with the timeouts on another node": (
        [dump_signal(8, 41, 40), dump_signal(9, 40, 40)], "collective_timeout", [9]),
    "nobody, when many had enqueued less": (
        [timeout(0), *(dump_signal(rank, 40, 40) for rank in (1, 2, 3))], "collective_timeout", []),
    "not a rank that has finished the collective": (
        [timeout(1), dump_signal(6, 41, 41)], "collective_timeout", []),
    "not a silent rank whose count shows that it came": (
        [*timeouts(0, 1, 3, op="SCATTER"), dump_signal(2, 41, 41)], "collective_timeout", []),
    "not a rank that says it timed out itself": (
        [timeout(1), dump_signal(6, 40, 40).replace(" rank 1", "this local rank")],
        "collective_timeout", []),
    "the desync report's": (
        [timeout(0), "  [5] finished collective #40, but didn't join collective #41"],
        "collective_timeout", [5]),
    "monitored_barrier's": (
        [raised(0, "RuntimeError: [Rank 0]: Ranks 2, 5 failed to pass monitoredBarrier in 30 ms")],
        "collective_timeout", [2, 5]),
    # Groups.
    "a global rank, from ranks within a group": (
        [timeout(8 + local, local, TP) for local in (0, 1, 3)], "collective_timeout", [10]),
    "the same in a strided group": (
        [timeout(3 + 8 * local, local, TP) for local in (1, 2, 3)], "collective_timeout", [3]),
    "through a group that waits for another": (
        [timeout(2, 0, TP), *timeouts(0, 1, seq=90)], "collective_timeout", []),
    "the same, once its mate is known to exist": (
        ["[rank3]: saving", timeout(2, 0, TP), *timeouts(0, 1, seq=90)], "collective_timeout", [3]),
    "nobody, from one member of a group": ([timeout(5, 1, TP)], "collective_timeout", []),
    "nobody, when two groups share numbers": (
        [old_timeout(1), old_timeout(1, ran=600_500), old_timeout(2), old_timeout(3)],
        "collective_timeout", []),
    "the first rank of the world, for an id": ([id_fetch(3, 3)], "store_timeout", [0]),
    "the first rank of a group, for an id": (
        [id_fetch(9, 1), id_fetch(10, 2)], "store_timeout", [8]),
    "nobody, when that group could start anywhere": ([id_fetch(9, 1)], "store_timeout", []),
    "the lower rank of a pair": ([id_fetch(3, 1, key="2:3")], "store_timeout", [2]),
    # Different calls.
    "the odd op": ([*timeouts(0, 2, 3), timeout(1, op="BROADCAST")], "collective_timeout", [1]),
    "the odd size": ([*timeouts(0, 1, 2), timeout(3, numel=1)], "collective_timeout", [3]),
    "not an uneven all-to-all": (
        [timeout(rank, op="ALLTOALL_BASE", numel=8 + (rank == 1)) for rank in range(4)],
        "collective_timeout", []),
    "the odd fingerprint, by each rank's own word": (
        [differs(0, ALL_REDUCE, 1, GARBLED), differs(1, ALL_REDUCE, 0, GARBLED),
         differs(2, BROADCAST, 0, GARBLED), differs(3, ALL_REDUCE, 0, GARBLED)], "mismatch", [2]),
    "nobody, from two fingerprints of many": (
        [differs(6, ALL_REDUCE, 1, BROADCAST)], "mismatch", []),
    # A rank's own failure.
    "an exception, not the timeouts that follow": (
        [raised(2, "KeyError: 'labels'"), *timeouts(0, 1, 3)], "user_error", [2]),
    "the same when the files were joined in rank order": (
        [*timeouts(0, 1), raised(2, "KeyError: 'labels'"), timeout(3)], "user_error", [2]),
    "not an error that follows the rank's own timeout": (
        [*timeouts(0, 1, 3), raised(1, "RuntimeError: CUDA error: unspecified launch failure")],
        "collective_timeout", [2]),
    "not an exception that the job survived": (
        [raised(None, "OSError: retrying"), *TRAINING, *timeouts(0, 1, 3)],
        "collective_timeout", [2]),
    "not an OOM that the job survived": (
        [raised(None, OOM), *TRAINING, *timeouts(0, 1, 3)], "collective_timeout", [2]),
    "an OOM without a rank, by the first exit": (
        [raised(None, OOM), torchrun(1, 1, rank=9)], "oom", [9]),
    "nobody, as a GPU's number is no rank": ([raised(None, OOM)], "oom", []),
    "nobody, from an unknown error inside a collective": (
        [raised(1, "RuntimeError: transport says no", "all_reduce")], "user_error", []),
    "the rank whose watchdog met a CUDA error": (
        [f"{header(4)}[PG ID 3 PG GUID 9 Rank 0] Process group watchdog thread terminated with "
         "exception: CUDA error: an illegal memory access was encountered"], "cuda_error", [4]),
    "a stuck watchdog, though training goes on": (
        [f"{header(4)}[PG 0 Rank 4] Heartbeat monitor timed out!", *TRAINING],
        "heartbeat_timeout", [4]),
    "two ranks on one GPU": (
        [raised(1, "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, invalid "
                "usage, NCCL version 2.20.5\nncclInvalidUsage: This usually reflects invalid usage."
                "\nLast error:\nDuplicate GPU detected : rank 1 and rank 0 both on device 1000")],
        "setup_error", [1]),
    # Launchers.
    "a global rank, from torchrun's report": ([torchrun(3, -9, rank=11)], "killed", [11]),
    "a segmentation fault": ([torchrun(1, -11, rank=1)], "killed", [1]),
    "nobody, from a local rank of some node": (["WORLD_SIZE=16", torchrun(3, -9)], "killed", []),
    "nobody, from an abort alone": ([torchrun(1, -6, rank=1)], "killed", []),
    "nobody, from an exit code alone": ([torchrun(1, 1, rank=1)], "user_error", []),
    "not a kill that came after the timeouts": (
        [*timeouts(0, 1, 3), torchrun(0, -9, rank=0)], "collective_timeout", [2]),
    "a kill, though its victims are logged first": (
        [raised(1, GLOO_CLOSED), torchrun(2, -9, rank=2)], "killed", [2]),
    "nobody, as srun's task may be a node": (
        ["srun: error: gpu-b: task 1: Out Of Memory"], "killed", []),
    "srun's task, when labels are ranks": (
        [*(f"{rank}: {raised(rank, GLOO_CLOSED).splitlines()[-1]}" for rank in (0, 1)),
         "srun: error: gpu-b: task 5: Killed"], "killed", [5]),
    "nobody, at the time limit": (
        ["slurmstepd: error: *** STEP 81.0 ON gpu-a CANCELLED AT 2025-03-14T10:30:00 DUE TO TIME "
         "LIMIT ***", torchrun(1, -9, rank=1)], "killed", []),
    "nobody, from DeepSpeed's last command": (
        ["[2025-03-14 10:30:00,123] [ERROR] [launch.py:322:sigkill_handler] ['python', 'train.py', "
         "'--local_rank=7'] exits with return code = -9"], "killed", []),
    "mp.spawn's process": (
        [raised(None, "torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated "
                "with signal SIGKILL")], "killed", [2]),
    "the first attempt's": (
        [*timeouts(0, 1, 3), "[default] Worker group FAILED. 2/3 attempts left; will restart "
         "worker group", raised(1, "ValueError: bad checkpoint")], "collective_timeout", [2]),
    # Joining.
    "the rank that is not in the store barrier": (
        [raised(None, "RuntimeError: " + barrier(rank, 3)) for rank in (0, 1, 2)],
        "rendezvous_timeout", [3]),
    # No failure.
    "a healthy job": (TRAINING, None, []),
    "a healthy job's warnings": (
        ["[W socket.cpp:464] [c10d] The server socket has failed to bind to [::]:29500 (errno: "
         "98 - Address already in use).", barrier(1, 3, WAITING), "timeout=600",
         "Rank 1: Completed store-based barrier for key:store_based_barrier_key:1 with 4 nodes.",
         "WARNING: CUDA out of memory, halving the batch", *TRAINING, "val error: 0.12"], None, []),
    "an exception at exit": (
        ["Exception ignored in: <function _Loader.__del__>", raised(None, "AttributeError: gone")],
        None, []),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_culprit_is(name, diagnosed):
    lines, symptom, culprits = CASES[name]
    diagnosis = diagnosed(*lines)
    assert (diagnosis.symptom, diagnosis.culprits) == (symptom, culprits), diagnosis.explanation
    assert (diagnosis.confidence == "none") == (not culprits)


def test_world_size_lets_the_last_rank_be_missed(diagnosed):
    assert "--world-size" in diagnosed(*timeouts(0, 1, 2)).next_steps[0]
    diagnosis = diagnosed(*timeouts(0, 1, 2), world_size=4)
    assert (diagnosis.culprits, diagnosis.confidence) == ([3], "high")


def test_ranks_of_nodes_whose_logs_are_missing_are_not_blamed(diagnosed):
    assert diagnosed(*timeouts(*range(8)), world_size=16).culprits == []


def test_world_size_below_a_rank_in_the_log_is_refused(diagnosed):
    with pytest.raises(ScenarioError, match="--world-size 2: the logs show rank 3"):
        diagnosed(*timeouts(0, 1, 3), world_size=2)


def test_facts_are_those_of_the_call_that_most_were_in(diagnosed):
    diagnosis = diagnosed(timeout(0, op="BROADCAST"), *timeouts(1, 2, 3, op="_ALLGATHER_BASE"))
    assert (diagnosis.op, diagnosis.seq, diagnosis.timeout_s) == ("all_gather", 41, 600)


def test_later_symptoms_are_listed_as_echoes(diagnosed):
    assert diagnosed(raised(2, OOM), *timeouts(0, 1, 3)).echoes == ["collective_timeout"]


def test_file_named_for_a_rank_gives_its_lines_that_rank(tmp_path):
    (tmp_path / "rank0.log").write_text(raised(None, GLOO_CLOSED))
    (tmp_path / "rank1.log").write_text(raised(None, OOM))
    assert diagnose(tmp_path).culprits == [1]


def test_file_named_for_a_node_does_not(tmp_path):
    (tmp_path / "rank0.log").write_text("\n".join(timeouts(0, 1)))
    (tmp_path / "rank1.log").write_text(raised(None, OOM))
    assert diagnose(tmp_path).culprits == []


def test_shrunk_runs_culprit_has_the_number_of_its_file(tmp_path):
    for rank, text in ((0, timeout(0)), (1, timeout(1)), (8, timeout(2)), (11, "")):
        (tmp_path / f"rank{rank}.log").write_text(text)
    assert diagnose(tmp_path).culprits == [11]


def test_failure_is_found_behind_a_flood_of_one_warning(diagnosed):
    warning = (
        "[rank0]:[W314 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=4)"
    )
    flood = [warning + " and so on" * 100] * 2500
    diagnosis = diagnosed(*flood, raised(2, OOM), *flood[:200])
    assert (diagnosis.symptom, diagnosis.culprits) == ("oom", [2])
    assert diagnosis.evidence[0].line == 2503


@pytest.mark.parametrize("padding", range(65_100, 65_600, 71))
def test_message_is_read_wherever_a_block_ends(padding, diagnosed):
    line = "x" * padding + " " + " ".join(timeouts(0, 1, 3)).replace("\n", " ") + " y" * 40_000
    diagnosis = diagnosed("z" * 65_535, line)
    assert (diagnosis.culprits, diagnosis.seq, diagnosis.evidence[0].line) == ([2], 41, 2)


def test_line_that_a_launchers_log_repeats_is_still_its_ranks(tmp_path):
    line = (
        "step 3: [unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation to complete\n"
    )
    for name, text in (("launcher", line), ("rank0", line), ("rank1", "")):
        (tmp_path / f"{name}.log").write_text(text)
    assert diagnose(tmp_path).culprits == [1]
