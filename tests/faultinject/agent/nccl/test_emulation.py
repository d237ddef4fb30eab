"""Users' scripts under nccl-emulated. The measured cases are in the conformance suite."""

import ctypes
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim import faults

SECOND = {"ranks": 1, "at": "all_reduce", "nth": 2}
NO_PAUSE = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0}


def train():
    dist.init_process_group("nccl", timeout=timedelta(seconds=2))
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


def test_handler_that_recovers_on_gloo_never_runs_on_nccl(faultinject):
    def job():
        dist.init_process_group("gloo")
        try:
            for _ in range(3):
                dist.all_reduce(torch.ones(4))
        except RuntimeError:
            return "saved a checkpoint"
        return "finished"

    late = [faults.Delay(**SECOND, duration="4s"), faults.Exit(**SECOND)]
    on_gloo, on_nccl = (
        faultinject.run(job, faults=late, cap_timeouts="2s", backend=backend)
        for backend in ("gloo", "nccl-emulated")
    )

    assert on_gloo.results[0] == "saved a checkpoint"
    assert on_nccl.results[0] is None
    assert (on_nccl.rank(0).fate, on_nccl.rank(0).exit_code) == ("aborted", -6)
    assert (
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2" in on_nccl.rank(0).message
    )
    assert on_nccl.mode == "nccl-emulated"
    assert any("emulated" in note for note in on_nccl.notes)


def test_every_op_gives_gloos_results(faultinject):
    def job():
        dist.init_process_group("gloo")
        me, size = dist.get_rank(), dist.get_world_size()
        tensors = [torch.arange(6.0) + 10 * me for _ in range(7)]
        pieces = [[torch.full((6,), float(each + me)) for each in range(size)] for _ in range(3)]
        dist.all_reduce(tensors[0], dist.ReduceOp.MAX)
        dist.broadcast(tensors[1], 1)
        dist.reduce(tensors[2], 2, dist.ReduceOp.PRODUCT)
        dist.all_gather(pieces[0], tensors[2 if me == 2 else 0])
        dist.gather(tensors[3], pieces[1] if me == 1 else None, 1)
        dist.scatter(tensors[3], pieces[2] if me == 2 else None, 2)
        dist.all_to_all_single(tensors[4], tensors[4].clone())
        dist.reduce_scatter_tensor(tensors[5][:2], tensors[5].clone())
        around = [
            dist.P2POp(dist.isend, tensors[6].clone(), (me + 1) % size),
            dist.P2POp(dist.irecv, tensors[6], (me - 1) % size),
        ]
        for work in dist.batch_isend_irecv(around):
            work.wait()
        large, names = torch.full((2 << 20,), float(me)), [None] * size
        dist.broadcast(large, 2)
        dist.all_gather_object(names, f"rank {me}")
        del tensors[2]  # What a reduce leaves on the other ranks is not defined.
        return (
            torch.stack(tensors).tolist(),
            [torch.cat(each).tolist() for each in pieces],
            large.sum().item(),
            names,
        )

    runs = [faultinject.run(job, ranks=3, backend=each) for each in ("gloo", "nccl-emulated")]

    runs[1].expect(status="completed", symptom=None)
    assert runs[1].results == runs[0].results


@pytest.mark.parametrize(
    ("fault", "symptom", "fates"),
    [
        (faults.KernelHang(**SECOND), "collective_timeout", ["aborted"]),
        (faults.CudaError(**SECOND, kind="illegal_access"), "cuda_error", ["aborted"]),
        (faults.Oom(**SECOND), "oom", ["aborted", "raised"]),
        (faults.Partition(**SECOND), "collective_timeout", ["aborted"]),
    ],
    ids=str,
)
def test_watchdog_ends_the_victims_of_a_fault(faultinject, fault, symptom, fates):
    run = faultinject.run(train, ranks=3, faults=[fault], backend="nccl-emulated", env=NO_PAUSE)

    run.expect(status="failed", symptom=symptom, culprits=[1])
    assert sorted({row.fate for row in run.ranks}) == fates


def test_monitor_aborts_a_rank_whose_watchdog_is_stuck(faultinject):
    run = faultinject.run(
        train,
        faults=[faults.WatchdogStall(**SECOND)],
        backend="nccl-emulated",
        env={"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": 1},
    )

    run.expect(status="failed", symptom="heartbeat_timeout", culprits=[1])
    assert [run.rank(rank).fate for rank in (0, 1)] == ["completed", "aborted"]


def test_mode_2_lets_the_script_go_on_and_fails_its_next_call(faultinject):
    run = faultinject.run(
        train,
        faults=[faults.Delay(**SECOND, duration="4s"), faults.Exit(**SECOND)],
        backend="nccl-emulated",
        env={**NO_PAUSE, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 2},
    )

    assert run.rank(0).fate == "raised"
    assert "NCCL communicator was aborted on rank 0" in run.rank(0).message


def test_variables_that_the_script_sets_before_init_are_followed(faultinject):
    def job():
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
        train()

    late = [faults.Delay(**SECOND, duration="4s"), faults.Exit(**SECOND)]
    run = faultinject.run(job, faults=late, backend="nccl-emulated")

    assert run.rank(0).fate == "raised"
    assert "NCCL communicator was aborted on rank 0" in run.rank(0).message


def test_mode_that_torchrun_sets_comes_before_the_old_variable(faultinject):
    run = faultinject.run(
        train,
        faults=[faults.Hang(**SECOND)],
        backend="nccl-emulated",
        launcher="torchrun",
        env={**NO_PAUSE, "NCCL_ASYNC_ERROR_HANDLING": 2},
    )

    assert run.rank(0).fate == "aborted"


@pytest.mark.parametrize(("traces", "after_s"), [(0, 60), (2000, 480)])
def test_rank_that_holds_the_gil_is_aborted_by_the_monitor_if_it_has_a_stack_to_print(
    faultinject, traces, after_s
):
    def job():
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), async_op=True)
        ctypes.PyDLL(None).sleep(86400)

    run = faultinject.run(
        job,
        faults=[faults.Hang(**SECOND)],
        backend="nccl-emulated",
        env={"TORCH_FR_BUFFER_SIZE": traces},
        fast_forward=True,
        deadline="1h",
    )

    assert run.rank(0).fate == "aborted"
    assert run.rank(0).at_s - run.faults[0].fired_at_s == pytest.approx(600 + after_s, abs=30)


def test_sizes_that_differ_hang_until_the_watchdog_and_blame_the_minority(faultinject):
    def job():
        dist.init_process_group("nccl", timeout=timedelta(seconds=2))
        dist.all_reduce(torch.ones(8 if dist.get_rank() == 2 else 4))

    run = faultinject.run(job, ranks=3, backend="nccl-emulated", env=NO_PAUSE)

    run.expect(status="failed", symptom="collective_timeout", culprits=[2])
    assert "all_reduce of 32 bytes where others called all_reduce of 16 bytes" in run.explanation


def test_debug_detail_turns_a_mismatch_into_an_exception(faultinject):
    def job():
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(8 if dist.get_rank() == 2 else 4))

    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    run = faultinject.run(job, ranks=3, backend="nccl-emulated", env=env)

    run.expect(status="failed", symptom="mismatch", culprits=[2])


def test_variable_that_torch_rejects_fails_init(faultinject):
    env = {"TORCH_NCCL_BLOCKING_WAIT": "off"}
    run = faultinject.run(train, backend="nccl-emulated", env=env)

    run.expect(status="failed", symptom="setup_error")
    assert "Invalid value for environment variable: TORCH_NCCL_BLOCKING_WAIT" in run.message


def test_script_can_destroy_its_group_and_make_another(faultinject, tmp_path):
    def job():
        totals = []
        for _ in range(2):
            store = dist.FileStore(f"{tmp_path}/{len(totals)}", 2)
            dist.init_process_group("nccl", store=store, rank=int(os.environ["RANK"]), world_size=2)
            dist.all_reduce(total := torch.ones(1))
            totals.append(total.item())
            dist.destroy_process_group()
        return totals

    assert faultinject.run(job, backend="nccl-emulated").results == [[2, 2], [2, 2]]


def test_script_that_needs_cuda_is_told_so():
    def job():
        dist.init_process_group("nccl")
        torch.ones(1).cuda()

    with pytest.raises(
        hangsim.UnsupportedError, match=r"(?s)needs CUDA itself.*test_emulation\.py"
    ):
        hangsim.inject(job, ranks=1, backend="nccl-emulated", preload=["pytest"])
