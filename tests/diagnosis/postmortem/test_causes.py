"""Made-up logs in which the cause is worded by another library, or an echo is louder than it."""

import pytest

from hangsim.diagnosis.postmortem import diagnose

TRAINING = [f"step {step} | loss 2.{step}" for step in range(4)]
DEEPEP = "RuntimeError: DeepEP error: CPU recv timeout"
TRAPPED = "RuntimeError: CUDA error: unspecified launch failure"
UNKNOWN = "moe.PeerTimeout: no tokens after 30.5 s"
OFI = "gpu-c:71:90 [2] cq:196 NCCL WARN NET/OFI Request 0x40 completed with error. RC: 5."
FAULT = "Memory access fault by GPU node-7 (Agent handle: 0x55) on address 0x7e. Reason: Unknown."
UNUSED = "RuntimeError: Expected to have finished reduction in the prior iteration before starting"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
EXABYTE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
NO_NAME = (
    "[W socket.cpp:752] [c10d] The IPv6 network addresses of (job-0, 29400) cannot be retrieved "
    "(gai error: -2 - Name or service not known)."
)
NO_STORE = "The client socket has timed out after 900s while trying to connect to (job-0, 29400)."
STACKS = ["Timeout (0:10:00)!", "Thread 0x00007f0b47c1bb80 (most recent call first):"] + [
    f'  File "train.py", line {line} in main' for line in range(120)
]
NVLINK = "RuntimeError: CUDA error: peer GPU memory over nvlink or a hardware error"
EXIT_BARRIER = "Error waiting on exit barrier. Elapsed: 300.1 seconds"
CLOSED = "RuntimeError: [gloo/pair.cc:534] Connection closed by peer [10.0.0.2]:4242"


def raised(error, *ranks, call=None):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 80, in <module>']
    if call:
        lines.append(f'  File "/env/torch/distributed/distributed_c10d.py", line 9, in {call}')
    prefixes = ["" if rank is None else f"[rank{rank}]: " for rank in ranks]
    return [prefix + line for prefix in prefixes for line in [*lines, error]]


def timeouts(*ranks, at="10:30:00", work="OpType=ALLREDUCE, NumelIn=8, NumelOut=8", seq=41):
    return [
        f"[rank{rank}]:[E314 {at}.123456789 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum={seq}, {work}, Timeout(ms)=600000) "
        f"ran for {600_020 + rank} milliseconds before timing out."
        for rank in ranks
    ]


def exited(local, code, at, agent=77):
    return (
        f"E0314 {at}.900000 {agent} torch/distributed/elastic/multiprocessing/api.py:897] failed "
        f"(exitcode: {code}) local_rank: {local} (pid: {550 + local}) of binary: python"
    )


def started(at):
    return (
        f"W0314 {at}.100000 77 torch/distributed/run.py:774] Setting OMP_NUM_THREADS environment "
        "variable for each process to be 1 in default"
    )


def under(frame, error, rank=None):
    *lines, last = raised(error, rank)
    return [*lines, f'{last.removesuffix(error)}  File "/env/{frame}", line 9, in wait', last]


def report(rank, local, code):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  host      : gpu-b.example\n  rank      : "
        f"{rank} (local_rank: {local})\n  exitcode  : {code} (pid: {550 + local})"
    )


def cancelled(why, at="10:21:00"):
    return f"slurmstepd: error: *** STEP 7.0 ON gpu-a CANCELLED AT 2026-03-14T{at} DUE TO {why} ***"


def models(rank, own, other, others):
    return raised(
        f"RuntimeError: DDP expects same model across all ranks, but Rank {rank} has {own} params, "
        f"while rank {other} has inconsistent {others} params.",
        rank,
    )


def sglang(*places):
    return [
        f"[2026-03-14 10:30:00 {at}] Watchdog timeout (self.watchdog_timeout=300)" for at in places
    ]


CASES = {
    # A wait, whoever worded it.
    "DeepEP's silent rank": (raised(DEEPEP, 0, 1, 3), "collective_timeout", [2]),
    "not the ranks whose DeepEP kernels trapped": (
        ["DeepEP combine forwarder (NVL check) timeout, channel: 1", *raised(TRAPPED, 0, 1, 3)],
        "collective_timeout", [2]),
    "the rank whose own kernel failed while the others waited in DeepEP": (
        [*raised(TRAPPED, 2), *raised(DEEPEP, 0, 1, 3)], "cuda_error", [2]),
    "SGLang's silent scheduler": (sglang("TP0", "TP1", "TP3"), "collective_timeout", [2]),
    "nobody, from places in SGLang's pipeline stages": (
        sglang("PP1 TP0", "PP1 TP1", "PP1 TP3"), "collective_timeout", []),
    "vLLM's worker that ran out of memory, not its engine's timeout": (
        ["(Worker_TP3 pid=71) ERROR 03-14 10:20:00 [executor.py:9] CUDA out of memory.",
         *raised("TimeoutError: RPC call to execute_model timed out.", None)], "oom", [3]),
    "vLLM's worker that died": (
        ["ERROR 03-14 10:20:00 [executor.py:9] Worker proc VllmWorker-2 died unexpectedly, "
         "shutting down executor.", *raised("RuntimeError: cancelled", None)], "killed", [2]),
    "vLLM's worker that raised, and so died": (
        [*(f"(Worker_TP1 pid=7) {line}" for line in raised("KeyError: 'a'", None)),
         "Worker proc VllmWorker-1 died unexpectedly"], "user_error", [1]),
    "the silent rank, not the worker whose abort vLLM reports first": (
        ["Worker proc VllmWorker-1 died unexpectedly", *timeouts(0, 1, 3)],
        "collective_timeout", [2]),
    "SGLang's scheduler whose logger begins the traceback": (
        ["[2026-03-14 10:20:00 TP2] Scheduler hit an exception: " + "\n".join(raised(OOM, None))],
        "oom", [2]),
    "the silent rank, for a wait that is not called a timeout": (
        raised("RuntimeError: peer did not respond within 300 s", 0, 1, 3), "collective_timeout",
        [2]),
    "the silent rank, for a timeout in unknown words": (
        raised(UNKNOWN, 0, 1, 3), "collective_timeout", [2]),
    "not the first to exit, when such timeouts have no ranks": (
        [*raised(UNKNOWN, None, None, None), exited(1, 1, "10:31:00"), report(1, 1, 1)],
        "collective_timeout", []),
    "the few whose own timeout the rest then waited for": (
        [*raised(UNKNOWN, 2, 5), *timeouts(0, 1, 3, 4, 6, 7)], "user_error", [2, 5]),
    "those whose download timed out": (
        raised("requests.exceptions.ReadTimeout: Read timed out.", 0, 1, 3), "user_error",
        [0, 1, 3]),
    "those that misspelt an argument": (
        raised("TypeError: unexpected keyword argument 'timeout'", 0, 3), "user_error", [0, 3]),
    "the first rank, for another backend's id": (
        raised("RuntimeError: [2] is setting up HCCL communicator and retrieving hcclUniqueId from "
               "[0] via c10d key-value store by key '0', but store->get('0') got error: ?", 2),
        "store_timeout", [0]),
    "the silent rank, for another backend's store": (
        raised("RuntimeError: store->get() got error: BLOCKING_WAIT", 1, 2, 3), "store_timeout",
        [0]),
    "not the ranks whose kernels trapped, where DeepEP's own words are lost": (
        raised(TRAPPED, 0, 1, 3), "cuda_error", []),
    "not the ranks that learnt of DeepEP's trap from NCCL": (
        ["DeepEP dispatch NVL receiver timeout, channel: 1",
         *raised("DistBackendError: NCCL error in: a.cpp:1, unhandled cuda error", 0, 1, 3)],
        "collective_timeout", [2]),
    "the rank whose assertion failed while DeepEP's kernels waited": (
        ["DeepEP dispatch NVL receiver timeout, channel: 1", *raised(TRAPPED, 0, 1, 3),
         *raised("RuntimeError: CUDA error: device-side assert triggered", 2)], "cuda_error", [2]),
    "the silent worker of vLLM, whose peers' tracebacks are shuffled": (
        [f"(Worker_TP{rank} pid=7) ERROR [a.py:9] {line}" for line in raised(UNKNOWN, None)
         for rank in (0, 1, 3)], "collective_timeout", [2]),
    "the last rank, which torchrun found alive": (
        [*raised(DEEPEP, 0, 1, 2), "Sending process 553 closing signal SIGTERM",
         exited(0, 1, "10:20:00"), *(report(rank, rank, 1) for rank in range(3))],
        "collective_timeout", [3]),
    "not vLLM's worker that waited for a message": (
        [f"(Worker_TP1 pid=7) {line}" for line in under("shm_broadcast.py", "TimeoutError")],
        "collective_timeout", []),
    "the silent rank, for a wait that only gives its length": (
        raised("AssertionError: the index did not appear in 600 seconds", 1, 2, 3),
        "collective_timeout", [0]),
    # Stalls.
    "faulthandler's timer": ([*TRAINING, *STACKS], "heartbeat_timeout", []),
    "faulthandler's timer, not the time limit": (
        [*STACKS, cancelled("TIME LIMIT")], "heartbeat_timeout", []),
    "no failure, when the job goes on after faulthandler's timer": ([*STACKS, "done"], None, []),
    "the silent rank, though faulthandler's timer came first": (
        [*STACKS, *timeouts(0, 1, 3)], "collective_timeout", [2]),
    "a list of nodes for an address": (
        [NO_NAME.replace("job-0", "gpu-[1-4]")] * 4, "rendezvous_timeout", []),
    "a name that torchrun could not resolve": (
        under("elastic/rendezvous/utils.py", "socket.gaierror: [Errno -2]"), "setup_error", []),
    "the script that could not resolve a name": (
        under("download.py", "socket.gaierror: [Errno -2]", 1), "user_error", [1]),
    "the exit barrier, where nothing else shows": ([EXIT_BARRIER], "store_timeout", []),
    "the silent rank, not another node's exit barrier": (
        [EXIT_BARRIER, *timeouts(0, 1, 3)], "collective_timeout", [2]),
    "a scheduler of SGLang that died, not the pipe that it closed": (
        ["Rank 3 scheduler is dead. Please check", *raised("EOFError", None)], "killed", []),
    "a command that the shell saw killed": (
        ["run.sh: line 14: 5102 Killed    python train.py"], "killed", []),
    "no failure, when the shell's own helper is killed": (
        ["run.sh: line 14: 5102 Killed    nvidia-smi -l 1"], None, []),
    "an eviction": (["The node was low on resource: ephemeral-storage."], "killed", []),
    "a name that never resolved, not the time limit": (
        [NO_NAME] * 4 + [cancelled("TIME LIMIT")], "rendezvous_timeout", []),
    "not a name that resolved in the end": (
        [NO_NAME] * 4 + TRAINING + [cancelled("TIME LIMIT")], "killed", []),
    "no failure, when other lines follow the wait": ([NO_NAME] * 4 + ["loaded"] * 3, None, []),
    "a heartbeat that NVRx missed, not the kill that follows": (
        ["[Cycle 0] Did not get subsequent heartbeat. Waited 300.00 seconds.",
         exited(1, -9, "10:31:00")], "heartbeat_timeout", []),
    # The cause, and not its echo.
    "a GPU fault, though the other node's log comes first": (
        [*timeouts(*range(4)), FAULT, exited(1, -6, "10:20:00"), report(5, 1, -6)],
        "cuda_error", [5]),
    "the silent rank, for a GPU fault without a writer": (
        [FAULT, *timeouts(0, 1, 3)], "cuda_error", [2]),
    "nobody, for such a fault and two silent ranks": (
        [FAULT, *timeouts(0, 3)], "cuda_error", []),
    "the child whose death Lightning reports": (
        ["[rank: 2] Child process with PID 441 terminated with code -9."], "killed", [2]),
    "the rank whose loader died, not its empty queue": (
        [*raised("_queue.Empty", 1), "[rank1]: The above exception was the direct cause of another",
         *raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", 1)],
        "shm_exhausted", [1]),
    "nobody, when all that is known is that a child failed": (
        raised("subprocess.CalledProcessError: Command 'train' returned non-zero", None),
        "user_error", []),
    "not libfabric's error after the timeouts": (
        [*timeouts(0, 1, 3), OFI], "collective_timeout", [2]),
    "not libfabric's error that the job survived": (
        [OFI, *TRAINING, *timeouts(0, 1, 3)], "collective_timeout", [2]),
    "the process that NCCL names": (
        ["gpu-b:551:90 [1] alloc.h:185 NCCL WARN Failed to CUDA calloc 1024 bytes",
         exited(1, 1, "10:20:00"), report(9, 1, 1)], "oom", [9]),
    "a preemption, not the timeouts after it": (
        [cancelled("PREEMPTION"), *timeouts(0, 1, 3)], "killed", []),
    "timeouts, not the preemption after them": (
        [*timeouts(0, 1, 3), cancelled("PREEMPTION", "10:31:00")], "collective_timeout", [2]),
    "a node's failure, though Slurm noticed it late": (
        [*timeouts(0, 1), "srun: error: Node failure on gpu-b"], "killed", []),
    "the adapter's error, not the rank that it silenced": (
        ["mlx5: gpu-c: got completion with error:", *timeouts(0, 1, 3)], "network_error", []),
    "the killed rank, not those that used its GPU's memory": (
        [*raised(NVLINK, 0, 1), exited(2, -9, "10:20:00"), report(2, 2, -9)], "killed", [2]),
    "the killed rank, not the one whose loader torchrun then ended": (
        [*raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated.", 0),
         exited(2, -9, "10:20:00"), report(2, 2, -9)], "killed", [2]),
    "not the rank that used its GPU as it was ended": (
        raised("RuntimeError: CUDA error: driver shutting down", 1), "killed", []),
    "the rank that read a torn file": (
        [*raised("EOFError: Ran out of input", 2), *timeouts(0, 1, 3)], "user_error", [2]),
    "the loader's own error, not the one that passes it on": (
        [*raised("RuntimeError: Caught RuntimeError in DataLoader worker process 0.", 1),
         *raised("RuntimeError: unable to write to file </torch_8_1_0>", 1)], "shm_exhausted", [1]),
    "the rank that torchrun names, not the node that mpirun does": (
        [f"[1,1]<stderr>:{line}" for line in
         (FAULT, exited(2, -6, "10:20:00"), *report(6, 2, -6).splitlines())], "cuda_error", [6]),
    # Different calls.
    "the rank with unused parameters": (
        [*raised(UNUSED, 2), *timeouts(0, 1, 3)], "mismatch", [2]),
    "the rank with another model": (
        [*models(0, 8, 2, 6), *models(1, 8, 2, 6), *models(2, 6, 0, 8), *models(3, 8, 2, 6)],
        "mismatch", [2]),
    "nobody, from two models of many": (["WORLD_SIZE=8", *models(0, 8, 2, 6)], "mismatch", []),
    "nobody, from a mismatch in unknown words": (
        raised("ValueError: batch sizes differ across ranks: [4, 3]", 0), "mismatch", []),
    "the script whose tensors have different ranks": (
        raised("ValueError: rank mismatch between labels and logits", 0), "user_error", [0]),
    "nobody, from a garbled object": (
        raised("EOFError: Ran out of input", 1, call="broadcast_object_list"), "mismatch", []),
    "nobody, from a garbled size": (
        raised(EXABYTE.replace("more than 1EB memory", "131072.00 GiB"), 1, call="gather_object"),
        "mismatch", []),
    "the script that asks for an exabyte itself": (raised(EXABYTE, 1), "user_error", [1]),
    "a list's all_gather among a tensor's, without sizes": (
        [*timeouts(0, 1, 2, work="OpType=_ALLGATHER_BASE"), *timeouts(3, work="OpType=ALLGATHER")],
        "collective_timeout", [3]),
    # Restarts.
    "the kill, not the error of the restart": (
        [*raised(CLOSED, 0), exited(1, -9, "10:20:00"), *raised("OSError: torn", 0, 1),
         exited(0, 1, "10:20:09"), report(0, 0, 1)], "killed", [1]),
    "the timeout, not the restart's lack of memory": (
        [*timeouts(0, 1, 3), exited(1, -6, "10:31:00"), *raised(FAULT, 2),
         exited(2, -6, "10:32:00")], "collective_timeout", [2]),
    "another node's kill, which is no second attempt": (
        [*raised(CLOSED, 0), exited(0, 1, "10:20:00"), report(0, 0, 1),
         exited(1, -9, "10:20:05"), report(3, 1, -9)], "killed", [3]),
    "the preemption, not the error of the requeued job": (
        [cancelled("JOB REQUEUE"), *raised("OSError: torn", 0, 1)], "killed", []),
    "the node's failure, not the error of the requeued job": (
        [cancelled("NODE FAILURE"), *raised("OSError: torn", 1)], "killed", []),
    "the first launch's error, where the same node fails again": (
        [*raised("KeyError: 'a'", 1), exited(1, 1, "10:20:00"), report(1, 1, 1), *raised(OOM, 3),
         exited(3, 1, "10:22:00", agent=99), report(3, 3, 1)], "user_error", [1]),
    "the other node's kill, where both nodes are launched again": (
        [*raised(CLOSED, 0), exited(0, 1, "10:20:00"), report(0, 0, 1),
         exited(2, -9, "10:20:05", agent=88), report(6, 2, -9), *raised(OOM, 3),
         exited(3, 1, "10:22:00", agent=99), report(3, 3, 1)], "killed", [6]),
    "the kill, where torchrun is seen to start again": (
        [exited(1, -9, "10:20:00"), report(1, 1, -9), started("10:20:30"), *raised(OOM, 3)],
        "killed", [1]),
    "the next node's error, whose torchrun had started earlier": (
        [*timeouts(0, 1), exited(0, -6, "10:31:00"), report(0, 0, -6), started("10:00:00"),
         *raised(OOM, 3)], "oom", [3]),
}  # fmt: skip


def advice(diagnosis):
    return " ".join(diagnosis.next_steps)


@pytest.mark.parametrize("name", CASES)
def test_culprit_is(name, diagnosed):
    lines, symptom, culprits = CASES[name]
    diagnosis = diagnosed(*lines)
    assert (diagnosis.symptom, diagnosis.culprits) == (symptom, culprits), diagnosis.explanation


@pytest.mark.parametrize(
    ("error", "ranks", "confidence"),
    [
        ("KeyError: 'x'", [2], "medium"),
        (UNKNOWN, [2], "low"),
        ("RuntimeError: no", [0, 1, 3], "low"),
    ],
)
def test_unknown_error_never_gets_high_confidence(diagnosed, error, ranks, confidence):
    diagnosis = diagnosed(*raised(error, *ranks), world_size=4)
    assert (diagnosis.culprits, diagnosis.confidence) == (ranks, confidence)


@pytest.mark.parametrize(
    ("lines", "hosts"),
    [
        ([OFI, *timeouts(0, 1)], ["gpu-c"]),
        (
            [cancelled("NODE FAILURE"), "srun: error: Node failure on gpu-b", "srun: done"],
            ["gpu-b"],
        ),
        ([cancelled("NODE FAILURE")], []),
        (["mlx5: gpu-c: got completion with error:"], ["gpu-c"]),
        (["Mar 14 10:20:00 gpu-c kernel: NVRM: GPU has fallen off the bus."], ["gpu-c"]),
        ([f"(Worker pid=7, ip=10.0.0.4) {FAULT}"], ["10.0.0.4"]),
        ([f"(Driver pid=7, ip=10.0.0.4) {line}" for line in raised(OOM, None)], []),
        ([*timeouts(1, 2, 3), exited(1, -6, "10:31:00"), report(1, 1, -6)], []),
    ],
    ids=[
        "NCCL's",
        "srun's",
        "not the one that printed Slurm's line",
        "the adapter's",
        "the kernel's",
        "Ray's",
        "not that of Ray's process which passes an error on",
        "not a victim's",
    ],
)
def test_host_is(diagnosed, lines, hosts):
    diagnosis = diagnosed(*lines)
    assert diagnosis.hosts == hosts
    assert all(host in diagnosis.explanation and host in advice(diagnosis) for host in hosts)


def test_preemption_in_another_file_is_put_in_order_by_its_time(tmp_path):
    (tmp_path / "job.out").write_text("\n".join(timeouts(0, 1, 3)))
    for at, symptom in (("10:21:00", "killed"), ("10:40:00", "collective_timeout")):
        (tmp_path / "slurm.err").write_text(cancelled("PREEMPTION", at))
        assert diagnose(tmp_path).symptom == symptom


def test_name_that_did_not_resolve_is_quoted_beside_the_timeout_that_it_caused(diagnosed):
    diagnosis = diagnosed(NO_NAME, *raised(f"TimeoutError: {NO_STORE}", None))
    assert (diagnosis.timeout_s, diagnosis.evidence[-1].text) == (900, NO_NAME)
    assert "/etc/hosts" in diagnosis.next_steps[0]


@pytest.mark.parametrize(
    "lines",
    [
        [f"Still waiting for 3 workers ({n}0 s)" for n in range(4)],
        ["waiting for the master", "nslookup: no answer from the name server"] * 3,
        ["monitor: hang detected", "monitor: leaving"],
    ],
)
def test_unknown_last_words_are_quoted_but_not_called_a_failure(diagnosed, lines):
    diagnosis = diagnosed(*TRAINING, *lines)
    assert (diagnosis.symptom, diagnosis.evidence[0].text in lines) == (None, True)
    assert diagnosed(*lines, *TRAINING).evidence == []


@pytest.mark.parametrize(
    ("ranks", "seq", "fits"), [(range(4), 1, True), (range(4), 41, False), ((0, 1, 3), 1, False)]
)
def test_p2p_is_suspected_only_if_all_are_in_the_first_collective(diagnosed, ranks, seq, fits):
    assert ("NCCL_P2P_DISABLE" in advice(diagnosed(*timeouts(*ranks, seq=seq)))) == fits


@pytest.mark.parametrize(("frame", "memory"), [("pin_memory.py", "host"), ("model.py", "GPU")])
def test_place_of_an_error_tells_which_memory_ran_out(diagnosed, frame, memory):
    diagnosis = diagnosed(*under(frame, "RuntimeError: CUDA error: out of memory", 1))
    assert (diagnosis.symptom, diagnosis.culprits) == ("oom", [1])
    assert f"{memory} memory" in diagnosis.next_steps[0]


def test_one_of_two_ranks_may_be_ahead_as_well_as_the_other_behind(diagnosed):
    idle = (
        "[rank1]:[E314 10:30:01.1 ProcessGroupNCCL.cpp:9] [PG ID 0 PG GUID 0(default_pg) Rank 1] "
        "Received a dump signal due to a collective timeout from rank 0 and we will try our best "
        "to dump the debug info. Last enqueued NCCL work: 40, last completed NCCL work: 40."
    )
    for lines in (timeouts(0), [*timeouts(0), idle]):
        diagnosis = diagnosed(*lines, world_size=2)
        assert (diagnosis.culprits, diagnosis.confidence) == ([1], "medium")
        assert ("rank == 0" in advice(diagnosis), "py-spy" in advice(diagnosis)) == (True, True)


def test_error_after_the_schedulers_end_is_quoted_last(diagnosed):
    diagnosis = diagnosed(cancelled("PREEMPTION"), *raised("OSError: torn", 1))
    assert (diagnosis.symptom, diagnosis.evidence[-1].text) == ("killed", "OSError: torn")


def test_ecc_error_on_rocm_has_no_xid(diagnosed):
    told = advice(diagnosed(*raised("RuntimeError: HIP error: uncorrectable ECC error", 1)))
    assert ("hardware" in told, "Xid" in told) == (True, False)


def test_ecc_error_is_hardware_and_no_kernel_to_hunt(diagnosed):
    told = advice(diagnosed(*raised("RuntimeError: CUDA error: uncorrectable ECC error", 1)))
    assert ("hardware" in told, "CUDA_LAUNCH_BLOCKING" in told) == (True, False)


@pytest.mark.parametrize(
    ("code", "words"), [(-9, "OOM"), (-11, "FAULTHANDLER"), (-7, "/dev/shm"), (-6, "own log")]
)
def test_advice_fits_the_signal(diagnosed, code, words):
    assert words in diagnosed(exited(1, code, "10:20:00")).next_steps[0]


def test_nccls_own_words_are_quoted_even_if_they_are_not_known(diagnosed):
    warning = "gpu-c:71:90 [2] plugin.c:12 NCCL WARN NET/New: endpoint 4 is gone"
    assert diagnosed(warning, *timeouts(0, 1)).evidence[-1].text == warning
    assert diagnosed(warning).symptom is None
    error = raised(
        "DistBackendError: NCCL error in: a.cpp:1\nncclInternalError: Check failed.", None
    )
    quote = diagnosed(*error, "Last error:", "No busid").evidence[0].text
    assert quote.endswith("Last error: No busid")


def test_failure_of_the_restart_is_quoted_last(diagnosed):
    diagnosis = diagnosed(*CASES["the kill, not the error of the restart"][0])
    assert (diagnosis.evidence[-1].text, diagnosis.echoes) == ("OSError: torn", ["peer_lost"])
    assert "restart" in diagnosis.evidence[-1].shows


def test_attempts_are_kept_apart_in_files_of_ranks_that_just_go_on(tmp_path):
    timeout = "RuntimeError: Timed out waiting 30000ms for recv operation to complete"
    files = {f"rank{r}": raised(timeout, r) + raised("OSError: torn", r) for r in (0, 1, 3)}
    files["rank2"] = raised("OSError: torn", 2)
    files["launcher"] = [exited(0, 1, "10:20:00"), exited(2, 1, "10:21:00")]
    for name, lines in files.items():
        (tmp_path / f"{name}.log").write_text("\n".join(lines))
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.symptom, diagnosis.culprits) == ("collective_timeout", [2])
    assert diagnosis.confidence == "low"


def test_attempts_are_kept_apart_by_torchruns_folders(tmp_path):
    for number, lines in enumerate((timeouts(0, 1, 3), raised("OSError: torn", 1))):
        (tmp_path / f"attempt_{number}").mkdir()
        (tmp_path / f"attempt_{number}" / "stderr.log").write_text("\n".join(lines))
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.symptom, diagnosis.culprits) == ("collective_timeout", [2])


NCCL = "gpu-c:71:90 [2] a.cc:50 NCCL WARN"
BEFORE_TIMEOUTS = {
    f"{NCCL} NET/OFI Could not send request for device 1. RC: -5": ("network_error", "gpu-c"),
    f"{NCCL} Net : Call to recv from 10.2.0.4<41> failed : No route to host": (
        "network_error", "10.2.0.4"),
    f"{NCCL} Failed to CUDA host alloc 4096 bytes": ("oom", "host memory"),
    "cxi:ep_data:cxip_report_send_completion():675<warn> nid1: TXC": ("network_error", "libfabric"),
    "Libfabric EFA provider has encountered an internal error:": ("network_error", "libfabric"),
    "UCX  ERROR Transport retry count exceeded on mlx5_0:1/IB": ("network_error", "InfiniBand"),
    "Memory critical error by agent node-0 (Agent handle: 0x55)": ("cuda_error", "map memory"),
    "Timeout after 6s of waiting for RPC response from GPU2 GSP!": ("cuda_error", "its driver"),
    "error: Step 7.0 exceeded memory limit (9 > 8), being killed": ("killed", "host memory"),
    "The node was low on resource: memory. Container main": ("killed", "host memory"),
    "RuntimeError: unable to mmap 99 bytes from file <m>: Cannot allocate memory (12)": (
        "oom", "host memory"),
    "Task failed due to the node dying.\n\nThe node (IP: 10.1.2.3, node ID: ab)": (
        "killed", "10.1.2.3"),
}  # fmt: skip


@pytest.mark.parametrize("line", BEFORE_TIMEOUTS)
def test_cause_wins_over_the_timeouts_that_follow(line, diagnosed):
    symptom, words = BEFORE_TIMEOUTS[line]
    diagnosis = diagnosed(*TRAINING, line, *timeouts(0, 1, 2, 3))
    assert diagnosis.symptom == symptom
    assert words in diagnosis.explanation


def test_repeated_wait_with_a_time_in_front_is_not_taken_for_wrapped_text(diagnosed):
    waits = [f"[10:0{n}:00] Still waiting for the data to be prepared ({n} min)" for n in range(8)]
    first = "Using /home/a/.cache/torch_extensions as the extensions' root"
    assert diagnosed(first, *waits).evidence[0].text == waits[-1]


def in_files(folder, **files):
    for name, lines in files.items():
        (folder / f"{name}.log").write_text("\n".join(lines))
    return diagnose(folder)


def test_wait_after_a_restart_does_not_move_a_kill_to_another_node(tmp_path):
    waits = {f"rank{r}": raised("RuntimeError: Socket Timeout", r) for r in (2, 3)}
    launcher = [exited(1, -9, "10:20:00"), exited(0, 1, "10:25:00")]
    diagnosis = in_files(tmp_path, rank0=[], rank1=[], launcher=launcher, **waits)
    assert (diagnosis.symptom, diagnosis.culprits) == ("killed", [])


def test_exit_code_that_others_errors_explain_is_not_the_silent_ranks(tmp_path):
    timeout = "RuntimeError: Timed out waiting 30000ms for recv operation to complete"
    waits = {f"rank{r}": raised(timeout, r, call="recv") for r in (0, 1, 3)}
    launcher = ["[ERROR] ['python', 'train.py'] exits with return code = 1"]
    assert in_files(tmp_path, rank2=[], launcher=launcher, **waits).culprits == []
