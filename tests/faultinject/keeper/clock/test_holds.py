"""The clock never jumps over work, or over a wait for something outside the job."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import socket
import struct
import subprocess
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

HOLD_S = 1.5


def while_a_peer_waits(work):
    """A job in which rank 1 does something first, and rank 0 would time out after any jump."""

    def job():
        dist.init_process_group("gloo")
        result = work() if dist.get_rank() == 1 else None
        dist.barrier()
        dist.destroy_process_group()
        return result

    return job


def assert_held(run, reason):
    run.expect(status="completed", symptom=None)
    assert run.ended_at_s < run.real_s + 1
    assert [note for note in run.notes if "kept to real speed" in note and reason in note]


@contextlib.contextmanager
def outside(serve):
    """The test's own process is no part of the job."""
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield
    thread.join()


def compute():
    until = time.thread_time() + HOLD_S
    while time.thread_time() < until:
        pass


def test_rank_that_computes_is_not_timed_out(faultinject):
    run = faultinject.run(while_a_peer_waits(compute), fast_forward=True)

    assert_held(run, "rank 1's main thread kept running")


@pytest.mark.parametrize(("family", "timeout"), [(socket.AF_INET, 3600), (socket.AF_UNIX, None)])
def test_download_is_waited_for(faultinject, family, timeout):
    server = socket.socket(family)
    server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0hangsim-test-{os.getpid()}")
    server.listen()
    address = server.getsockname()

    def serve():
        with server, server.accept()[0] as client:
            time.sleep(HOLD_S + 1)
            client.sendall(b"weights")

    def download():
        with socket.socket(family) as connection:
            connection.settimeout(timeout)
            connection.connect(address)
            return connection.recv(100)

    with outside(serve):
        run = faultinject.run(while_a_peer_waits(download), fast_forward=True)

    assert_held(run, "which is outside the job")
    assert run.results[1] == b"weights"


def test_pipe_from_outside_is_waited_for(faultinject, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def serve():
        with pipe.open("w") as writer:
            time.sleep(HOLD_S)
            writer.write("data")

    with outside(serve):
        run = faultinject.run(while_a_peer_waits(lambda: pipe.read_text()), fast_forward=True)

    assert_held(run, "a pipe, which is outside the job")


def start_io_worker():
    """As torch's store does now and then. False where io_uring is forbidden."""
    call, parameters = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(120)
    if (ring := call(425, 1, parameters)) < 0:
        return False
    (tail_at,) = struct.unpack_from("I", parameters, 44)
    mmap.mmap(ring, 64, offset=0x10000000)[:2] = b"\x00\x10"  # IORING_OP_NOP, IOSQE_ASYNC
    struct.pack_into("I", mmap.mmap(ring, tail_at + 4), tail_at, 1)
    return call(426, ring, 1, 1, 1, None, None) == 1


def test_idle_io_uring_worker_does_not_hold_the_clock(faultinject):
    def job():
        dist.init_process_group("gloo")
        has_worker = start_io_worker()
        time.sleep(3600)
        return has_worker

    run = faultinject.run(job, ranks=1, fast_forward=True)

    run.expect(status="completed")
    if run.results != [True]:
        pytest.skip("this host has no io_uring")


def test_lock_that_is_held_outside_is_waited_for(faultinject, tmp_path):
    os.mkfifo(asking := tmp_path / "asking")
    held = (tmp_path / "lock").open("w")
    fcntl.flock(held, fcntl.LOCK_EX)

    def serve():
        with held:
            asking.read_text()
            time.sleep(HOLD_S)

    def lock():
        asking.write_text("")
        with (tmp_path / "lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)

    with outside(serve):
        run = faultinject.run(while_a_peer_waits(lock), fast_forward=True)

    assert_held(run, "a lock on")


def test_program_that_is_not_on_the_clock_is_waited_for(faultinject):
    command = [shutil.which("sleep"), str(HOLD_S)]
    job = while_a_peer_waits(lambda: subprocess.call(command, env={}))

    assert_held(faultinject.run(job, fast_forward=True), "the process sleep had a timer")


def test_bytes_that_tcp_holds_back_are_waited_for(faultinject):
    """Nagle's rule keeps a second small write until the first is acknowledged, some 40 ms later."""

    def job():
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname(), timeout=600)
        served = server.accept()[0]
        served.settimeout(600)
        for _ in range(20):
            client.send(b"a")
            client.send(b"b")
            assert served.recv(1) + served.recv(1) == b"ab"
            served.send(b"c")
            client.recv(1)

    faultinject.run(job, ranks=1, fast_forward=True).expect(status="completed", symptom=None)


def test_large_transfers_and_synced_writes_skip_no_timeout(faultinject, tmp_path):
    def job():
        dist.init_process_group("gloo", timeout=timedelta(minutes=10))
        for turn in range(4):
            weights = torch.ones(1 << 22)
            dist.all_reduce(weights)
            if dist.get_rank() == turn % 2:
                with (tmp_path / "checkpoint").open("wb") as file:
                    torch.save(weights, file)
                    os.fsync(file.fileno())
        dist.destroy_process_group()

    run = faultinject.run(job, fast_forward=True)

    run.expect(status="completed", symptom=None)
    assert run.ended_at_s < run.real_s + 1


def test_thread_that_spins_is_named(faultinject):
    def spin():
        while True:
            pass

    def job():
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            threading.Thread(target=spin, name="prefetch", daemon=True).start()
            time.sleep(3600)
        dist.barrier()

    run = faultinject.run(job, fast_forward=True, deadline="5s")

    run.expect(status="hung", symptom=None)
    assert "The clock could not jump: rank 1's thread prefetch, at test_holds.py" in run.explanation
