"""What each fault does to real ranks."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim import faults
from hangsim.faultinject import host

THIRD = {"ranks": 1, "at": "all_reduce", "nth": 3}


def train():
    """Returns how long each step took."""
    dist.init_process_group("gloo")
    took_s = []
    for _ in range(4):
        began = time.monotonic()
        dist.all_reduce(torch.ones(250_000))
        took_s.append(time.monotonic() - began)
    dist.destroy_process_group()
    return took_s


def use_the_store():
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    store.set(str(dist.get_rank()), "value")
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    began = time.monotonic()
    store.get(str(dist.get_rank()))
    took_s = time.monotonic() - began
    dist.barrier()
    return took_s


@pytest.fixture(params=["namespace", "in-process"])
def form(request, monkeypatch):
    if request.param == "in-process":
        monkeypatch.setenv(host.NO_NAMESPACES_VARIABLE, "1")
    elif not (host.private_network() and host.private_shm()):
        pytest.skip(host.private_network().obstacle or host.private_shm().obstacle)
    return request.param


def is_labelled_in_process(run):
    return any("in-process" in note for note in run.notes)


@pytest.mark.parametrize(
    ("fault", "symptom", "fate", "exit_code"),
    [
        (faults.Kill(**THIRD), "peer_lost", "killed", -9),
        (faults.Exit(**THIRD), "peer_lost", "exited", 0),
        (faults.Exit(**THIRD, code=7), "peer_lost", "exited", 7),
        (faults.Error(**THIRD), "user_error", "raised", 1),
        (faults.Oom(**THIRD), "oom", "raised", 1),
        (faults.CudaError(**THIRD, kind="ecc"), "cuda_error", "raised", 1),
        (faults.Skip(**THIRD), "peer_lost", "completed", 0),
    ],
    ids=str,
)
def test_rank_that_leaves_is_the_culprit(faultinject, fault, symptom, fate, exit_code):
    run = faultinject.run(train, ranks=3, faults=[fault])

    run.expect(status="failed", symptom=symptom, culprits=[1])
    assert (run.rank(1).fate, run.rank(1).exit_code) == (fate, exit_code)
    assert run.rank(0).fate == run.rank(2).fate == "raised"


@pytest.mark.parametrize("kind", [faults.Delay, faults.Freeze, faults.Partition])
def test_job_outlasts_a_short_fault(faultinject, kind):
    run = faultinject.run(train, ranks=3, faults=[kind(**THIRD, duration="1s")])

    run.expect(status="completed", symptom=None, culprits=[])
    assert sum(run.results[0]) >= 1


def test_partition_times_everyone_out_and_blames_the_rank_cut_off(faultinject):
    run = faultinject.run(train, ranks=3, faults=[faults.Partition(**THIRD)], cap_timeouts="2s")

    run.expect(status="failed", symptom="collective_timeout", culprits=[1])


def test_rank_that_is_cut_off_from_the_start_never_joins(faultinject):
    def job():
        dist.init_process_group("gloo", timeout=timedelta(seconds=2))

    run = faultinject.run(job, faults=[faults.Partition(ranks=1)], deadline="6s")

    run.expect(symptom="rendezvous_timeout", culprits=[1])


def test_slow_link_stretches_a_collective_by_its_bytes(faultinject):
    run = faultinject.run(train, faults=[faults.SlowLink(**THIRD, bandwidth="2MB/s")])

    run.expect(status="completed", symptom=None)
    # In each of the two throttled steps, a megabyte leaves the rank.
    assert sum(run.results[1][2:]) >= 0.9


def test_timed_fault_cuts_a_sleep_short(faultinject):
    def job():
        dist.init_process_group("gloo")
        time.sleep(600)

    run = faultinject.run(job, ranks=1, faults=[faults.Error(after="1s")])

    run.expect(status="failed", symptom="user_error")
    assert run.faults[0].fired_at_s >= 1


def test_lost_store_spares_collectives_and_fails_the_next_store_call(faultinject, form):
    run = faultinject.run(use_the_store, faults=[faults.StoreLoss(ranks=1, at="all_reduce")])

    run.expect(status="failed", symptom="store_lost", culprits=[1])
    assert run.rank(1).where.startswith("store_get")
    assert is_labelled_in_process(run) or form == "namespace"


def test_stalled_store_answers_when_the_stall_is_over(faultinject, form):
    stall = faults.StoreStall(ranks=1, at="store_get", duration="1s")
    run = faultinject.run(use_the_store, faults=[stall])

    run.expect(status="completed", symptom=None)
    assert run.results[1] >= 1
    assert is_labelled_in_process(run) == (form == "in-process")


@pytest.fixture
def full_shm_raises(form):
    if form == "namespace" and torch.__version__ < (2, 10):
        pytest.skip("this torch raises nothing on a full /dev/shm")


def test_full_shm_ends_the_rank_as_the_installed_torch_does(faultinject):
    if not (ability := host.private_shm()):
        pytest.skip(ability.obstacle)

    run = faultinject.run(
        lambda: torch.ones(1 << 20).share_memory_(), ranks=1, faults=[faults.ShmQuota(size="1MiB")]
    )

    run.expect(status="failed", culprits=[0])
    assert run.rank(0).exit_code == (-signal.SIGBUS if torch.__version__ < (2, 10) else 1)


@pytest.mark.usefixtures("full_shm_raises")
def test_shm_quota_is_shared_by_the_ranks_and_spares_the_host(faultinject, form):
    def share():
        dist.init_process_group("gloo")
        kept = []
        for turn in range(2):
            if turn == dist.get_rank():
                kept.append(torch.ones(3 << 20, dtype=torch.uint8).share_memory_())
            dist.barrier()

    before = os.statvfs("/dev/shm").f_blocks
    run = faultinject.run(share, faults=[faults.ShmQuota(size="4MiB")])

    run.expect(status="failed", symptom="shm_exhausted", culprits=[1])
    assert "No space left on device" in run.rank(1).message
    assert is_labelled_in_process(run) == (form == "in-process")
    assert os.statvfs("/dev/shm").f_blocks == before


@pytest.mark.usefixtures("full_shm_raises")
def test_shm_quota_can_begin_in_the_middle_of_a_job(faultinject, form):
    def share():
        dist.init_process_group("gloo")
        for step in range(5):
            dist.barrier()
            try:
                torch.ones(1 << 20).share_memory_()
            except RuntimeError:
                return step
        return None

    quota = faults.ShmQuota(size="1MiB", at="barrier", nth=3)
    assert faultinject.run(share, ranks=1, faults=[quota]).results == [2]


@pytest.mark.parametrize(
    ("fault", "way_out"),
    [(faults.Partition(), "freeze"), (faults.KernelHang(), "nccl-emulated")],
    ids=["partition", "kernel_hang"],
)
def test_fault_that_cannot_be_had_is_refused(monkeypatch, fault, way_out):
    monkeypatch.setenv(host.NO_NAMESPACES_VARIABLE, "1")

    with pytest.raises(hangsim.UnsupportedError, match=way_out):
        hangsim.inject(train, ranks=2, faults=[fault], backend="gloo")


@pytest.mark.usefixtures("full_shm_raises")
def test_shm_quota_holds_in_a_job_that_never_calls_init(faultinject, form):
    def share():
        torch.ones(1 << 20).share_memory_()

    run = faultinject.run(share, ranks=1, faults=[faults.ShmQuota(size="1MiB")])

    run.expect(status="failed", symptom="shm_exhausted")


def test_timed_fault_does_not_hide_the_error_of_the_call_that_it_waited_for(faultinject):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()

    held = [faults.Hang(ranks=0, at="barrier"), faults.Hang(ranks=1, after="10m")]
    with pytest.raises(AssertionError, match=r"after=10m.* never fired"):
        faultinject.run(job, faults=held, fast_forward=True, launcher="torchrun")
