"""Takes the Python stacks that go into a rank's record. All are innermost first."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
from types import CodeType, FrameType

_DEEPEST = 200

Stack = list[tuple[str, int, str]]
#: Code and the offset of its current instruction. Lines cost more to find, so they come later.
Trail = list[tuple[CodeType, int]]


def trail(frame: FrameType | None) -> Trail:
    """Holds no frame, so it keeps none of the script's tensors alive."""
    found = []
    while frame:
        found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found


def describe(taken: Trail) -> Stack:
    return [_row(code, _line(code, offset)) for code, offset in taken[:_DEEPEST]]


def of_main_thread() -> Stack:
    return describe(trail(sys._current_frames().get(threading.main_thread().ident or 0)))


def of_threads() -> list[tuple[int | None, str, Stack]]:
    """Each with the kernel's id for it, and its name."""
    current, main = sys._current_frames(), threading.main_thread()
    # After a fork, Python still has the parent's id for the main thread.
    return [
        (
            os.getpid() if each is main else each.native_id,
            each.name,
            describe(trail(current.get(each.ident or 0))),
        )
        for each in threading.enumerate()
    ]


def of_error(error: BaseException) -> Stack:
    passed = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [_row(frame.f_code, line) for frame, line in itertools.islice(passed, _DEEPEST)]


def _line(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def _row(code: CodeType, line: int | None) -> tuple[str, int, str]:
    return code.co_filename, line or 0, code.co_name
