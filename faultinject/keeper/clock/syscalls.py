"""What a blocked thread waits for, from the system call that it is in."""

import os
import platform
import struct
from typing import NamedTuple

#: Each call's number on x86-64 and on arm64. A thread in any other is taken to be at work.
_NUMBERS = {
    "accept": (43, 202),
    "accept4": (288, 242),
    "clock_nanosleep": (230, 115),
    "epoll_pwait": (281, 22),
    "epoll_wait": (232, None),
    "fcntl": (72, 25),
    "flock": (73, 32),
    "futex": (202, 98),
    "nanosleep": (35, 101),
    "pause": (34, None),
    "poll": (7, None),
    "ppoll": (271, 73),
    "pselect": (270, 72),
    "read": (0, 63),
    "readv": (19, 65),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "restart": (219, 128),
    "select": (23, None),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "sigsuspend": (130, 133),
    "sigtimedwait": (128, 137),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "write": (1, 64),
    "writev": (20, 66),
}
_NAMES = {numbers[platform.machine() == "aarch64"]: name for name, numbers in _NUMBERS.items()}


class Blockage(NamedTuple):
    """What can end a thread's wait, apart from the job's other threads."""

    has_timeout: bool = False
    descriptors: tuple[int, ...] = ()
    #: The descriptor of a file that it wants to lock.
    lock: int | None = None


def blockage(pid: int, syscall: bytes) -> Blockage | None:
    """`syscall` is the text of /proc's file. None if the call is not known to be a wait."""
    number, *registers = syscall.split()
    a = [int(each, 16) for each in registers]
    match name := _NAMES.get(int(number)):
        case None:
            return None
        case "futex":
            return Blockage(has_timeout=a[3] != 0)
        case "sigtimedwait":
            return Blockage(has_timeout=a[2] != 0)
        case "nanosleep" | "clock_nanosleep" | "restart":
            return Blockage(has_timeout=True)
        case "pause" | "sigsuspend" | "wait4" | "waitid":
            return Blockage()
        case "flock" | "fcntl":
            return Blockage(lock=a[0])
        case "epoll_wait" | "epoll_pwait":
            return Blockage(_is_milliseconds(a[3]), (a[0],))
        case "poll" | "ppoll":
            asked = struct.iter_unpack("i4x", _memory(pid, a[0], 8 * a[1]))
            has_timeout = _is_milliseconds(a[2]) if name == "poll" else a[2] != 0
            return Blockage(has_timeout, tuple(fd for (fd,) in asked if fd >= 0))
        case "select" | "pselect":
            sets = [_memory(pid, address, (a[0] + 7) // 8) for address in a[1:4] if address]
            bits = [int.from_bytes(each, "little") for each in sets]
            fds = (fd for fd in range(a[0]) if any(each >> fd & 1 for each in bits))
            return Blockage(a[4] != 0, tuple(fds))
    return Blockage(descriptors=(a[0],))


def _is_milliseconds(register: int) -> bool:
    """A negative `int` is no timeout."""
    return not register & 0x80000000


def _memory(pid: int, address: int, size: int) -> bytes:
    fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, size, address)
    finally:
        os.close(fd)
