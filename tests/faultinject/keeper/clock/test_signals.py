"""Under fast-forward a signal reaches the thread that it would reach without."""

import os
import signal
import threading
import time

HOUR = 3600


class Woken(Exception):
    pass


def wake(*_):
    raise Woken


def seconds_slept(send):
    """The main thread sleeps for an hour, and another calls `send` after a minute."""

    def sender():
        time.sleep(60)
        send()
        time.sleep(1)

    signal.signal(signal.SIGTERM, wake)
    thread = threading.Thread(target=sender)
    began = time.monotonic()
    thread.start()
    try:
        time.sleep(HOUR)
    except Woken:
        return time.monotonic() - began
    finally:
        thread.join()


def test_signal_to_the_process_wakes_its_main_thread_while_others_wait(faultinject):
    def job():
        # On one core the sender begins its next wait before the main thread has woken.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return [seconds_slept(lambda: os.kill(os.getpid(), signal.SIGTERM)) for _ in range(20)]

    [slept] = faultinject.run(job, ranks=1, fast_forward=True, deadline="2d").results
    assert max(slept) < HOUR / 2


def test_signal_that_a_thread_raises_for_itself_leaves_the_main_thread_asleep(faultinject):
    def job():
        def send():
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

        return seconds_slept(send)

    [slept] = faultinject.run(job, ranks=1, fast_forward=True, deadline="2d").results
    assert slept >= HOUR


def test_signal_that_the_main_thread_blocks_is_taken_by_another(faultinject):
    def job():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        (thread := threading.Thread(target=time.sleep, args=[120])).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
        thread.join()
        return heard, signal.sigpending()

    run = faultinject.run(job, ranks=1, fast_forward=True, deadline="1h")
    assert run.results == [([True], set())]
