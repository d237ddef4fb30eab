"""Streams and events: the order of a GPU's work, and where the host waits for it."""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .devices import index_for, node, this_thread

#: How many kernels a held-up stream takes before a launch blocks. Measured on an H200.
_QUEUE_DEPTH = 1021
#: Queueing an operator costs more than running it, so a collective gets this long to finish first.
_GRACE_S = 0.05


class Task:
    """Work on a GPU that is not over yet. It starts when all that it comes `after` has finished.

    With no `run`, it is over as it starts. A collective is over when its backend says so.
    """

    def __init__(
        self,
        index: int,
        after: Iterable[Task | None] = (),
        run: Callable[[], None] | None = None,
        *,
        is_collective: bool = False,
    ) -> None:
        self.index = index
        self.is_collective = is_collective
        self.is_done = False
        self.queued_at = self.done_at = time.monotonic()
        self.run = run
        self._dependents: list[Task] = []
        self._on_done: list[Callable[[], None]] = []
        with engine.lock:
            awaited = {each for each in after if each and not each.is_done}
            self._awaited = len(awaited)
            for each in awaited:
                each._dependents.append(self)
            engine.unfinished[self] = None
            if is_collective:
                engine.collectives[self] = None
        if not awaited and self._start():
            self.finish()

    def finish(self) -> None:
        finished = [self]
        while finished:
            task, ready = finished.pop(), []
            with engine.lock:
                if task.is_done:
                    continue
                task.is_done, task.done_at, task.run = True, time.monotonic(), None
                engine.unfinished.pop(task, None)
                engine.collectives.pop(task, None)
                for each in task._dependents:
                    each._awaited -= 1
                    ready += [each] * (not each._awaited)
                task._dependents = []
            while task._on_done:
                task._on_done.pop()()
            finished += [each for each in ready if each._start()]

    def wait(self, timeout_s: float | None = None) -> bool:
        """Python's way of waiting, for threads that stand for the GPU."""
        done = threading.Event()
        return not self._tell(done.set) or done.wait(timeout_s)

    def block(self) -> None:
        """The host's way of waiting: in C++, where no signal handler of the script's runs."""
        if not self.is_done:
            done: Any = torch.futures.Future()
            if self._tell(lambda: done.set_result(None)):
                done.wait()

    def _tell(self, on_done: Callable[[], None]) -> bool:
        with engine.lock:
            self._on_done += [on_done] * (not self.is_done)
            return not self.is_done

    def _start(self) -> bool:
        """True if there is nothing to do."""
        if self.run:
            engine.execute(self)
        return not (self.run or self.is_collective)


class Engine:
    """All that a process has queued on its GPUs, and the thread that computes it."""

    def __init__(self) -> None:
        #: Both in the order of their launch.
        self.unfinished: dict[Task, None] = {}
        self.collectives: dict[Task, None] = {}
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.unfinished.clear()
        self.collectives.clear()
        #: Of a queued operator. As on a GPU, the host hears of it when it next waits.
        self.error: Exception | None = None
        self._ready: queue.SimpleQueue[Task] | None = None

    def execute(self, task: Task) -> None:
        with self.lock:
            if self._ready is None:
                self._ready = queue.SimpleQueue()
                name = "hangsim-gpu"
                threading.Thread(
                    target=self._serve, args=[self._ready], name=name, daemon=True
                ).start()
        self._ready.put(task)

    def block(self, tasks: Iterable[Task | None]) -> None:
        for task in filter(None, tasks):
            task.block()
        if self.error:
            raise RuntimeError("CUDA error: device-side assert triggered") from self.error

    def synchronize(self, index: int) -> None:
        self.block([task for task in list(self.unfinished) if task.index == index])

    def finish_soon(self, tasks: Iterable[Task]) -> bool:
        """Waits for the tasks, unless a collective is or becomes late."""
        with self.lock:
            oldest = next(iter(self.collectives), None)
        until = (oldest.queued_at if oldest else time.monotonic()) + _GRACE_S
        return all(
            task.is_done or (until > (now := time.monotonic()) and task.wait(until - now))
            for task in tasks
        )

    def drain(self) -> None:
        """For the exit: a thread that is inside torch when Python finalises aborts the process."""
        if self._ready is not None:
            with self.lock:
                for task in self.unfinished:
                    task.run = None
            Task(0, run=lambda: None).wait()

    def _serve(self, ready: queue.SimpleQueue[Task]) -> None:
        with torch.inference_mode():
            while True:
                self._compute(ready.get())

    def _compute(self, task: Task) -> None:
        try:
            if run := task.run:
                run()
        except Exception as error:
            self.error = self.error or error
        run = None  # It holds tensors, which must be gone before the host goes on.
        task.finish()


engine = Engine()
_stream_ids = itertools.count(1)


class Stream:
    """Stands for `torch.cuda.Stream` and `torch.Stream`."""

    device_type = 1

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.device_index = index_for(device)
        self.priority = priority
        self.stream_id = self.cuda_stream = next(_stream_ids)
        #: All that has been queued on it is over when this is.
        self.tail: Task | None = None
        #: For each kernel that a GPU would not have run yet, what holds it up.
        self._backlog: deque[Task] = deque()
        self._outer: list[tuple[int, Stream]] = []

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.device_index)

    def count_launch(self) -> None:
        """The CPU may run the kernel early, but it takes a place in the GPU's queue."""
        backlog = self._backlog
        while backlog and backlog[0].is_done:
            backlog.popleft()
        if self.tail and not self.tail.is_done:
            backlog.append(self.tail)
        if len(backlog) > _QUEUE_DEPTH:
            backlog[0].block()

    def put(self, run: Callable[[], None], after: Iterable[Task]) -> Task:
        self.tail = task = Task(self.device_index, [self.tail, *after], run)
        return task

    def follow(self, task: Task | None) -> None:
        if task and not task.is_done:
            self.tail = task if self.query() else Task(self.device_index, [self.tail, task])

    def wait_stream(self, stream: Stream) -> None:
        self.follow(stream.tail)

    def wait_event(self, event: Event) -> None:
        self.follow(event.task)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.tail is None or self.tail.is_done

    def synchronize(self) -> None:
        engine.block([self.tail])

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __enter__(self) -> Stream:
        self._outer.append((this_thread.index, current(self.device_index)))
        make_current(self)
        return self

    def __exit__(self, *_: object) -> None:
        index, stream = self._outer.pop()
        make_current(stream)
        this_thread.index = index

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event:
    """Stands for `torch.cuda.Event` and `torch.Event`."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.task: Task | None = None
        self.device: torch.device | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current()
        self.task, self.device = Task(stream.device_index, [stream.tail]), stream.device

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current()).follow(self.task)

    def query(self) -> bool:
        return self.task is None or self.task.is_done

    def synchronize(self) -> None:
        engine.block([self.task])

    def elapsed_time(self, end_event: Event) -> float:
        if self.task is None or end_event.task is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end_event.task.done_at - self.task.done_at) * 1000


_defaults: dict[int, Stream] = {}


def default(index: int) -> Stream:
    if index not in _defaults:
        stream = Stream(index)
        stream.stream_id = stream.cuda_stream = 0
        _defaults.setdefault(index, stream)
    return _defaults[index]


def current(index: int | None = None) -> Stream:
    index = this_thread.index if index is None else index
    return this_thread.streams.get(index) or default(index)


def make_current(stream: Stream | None) -> None:
    if stream is not None:
        this_thread.index = stream.device_index
        this_thread.streams[stream.device_index] = stream


def stall() -> None:
    """Launches a kernel that never ends on the rank's GPU."""
    current(node.chosen).follow(Task(node.chosen, is_collective=True))
