"""The system calls that Python 3.10 has no functions for."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

NEW_MOUNTS = 0x00020000
NEW_HOSTNAME = 0x04000000
NEW_NETWORK = 0x40000000
_NEW_USERS = 0x10000000

REMOUNT = 0x20
BIND = 0x1000
_DETACH = 2
_RECURSIVE_PRIVATE = 0x4000 | 0x40000

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_CAP_NET_ADMIN = 12
_CAPABILITY_VERSION_3 = 0x20080522

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _prctl(*arguments: int) -> None:
    _call("prctl", *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5]))


def adopt_orphans(adopts: bool = True) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, adopts)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def unshare(kinds: int) -> None:
    """Enters new namespaces. Without privilege it takes a user namespace too, under the same id."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", kinds)
    except PermissionError:
        _call("unshare", kinds | _NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if kinds & NEW_MOUNTS:
        # Otherwise a mount made in here would appear on the host too.
        mount("none", "/", flags=_RECURSIVE_PRIVATE)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = map(os.fsencode, (source, target, kind))
    _call("mount", *paths, ctypes.c_ulong(flags), options.encode())


def unmount(target: str) -> None:
    _call("umount2", os.fsencode(target), _DETACH)


def raise_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def keep_network_rights() -> None:
    """Lets the next program keep CAP_NET_ADMIN, which exec takes from anyone but root."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    effective_permitted_inheritable = (ctypes.c_uint32 * 6)()
    _call("capget", header, effective_permitted_inheritable)
    effective_permitted_inheritable[2] |= 1 << _CAP_NET_ADMIN
    _call("capset", header, effective_permitted_inheritable)
    _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_NET_ADMIN)


def exit_code(pid: int, pidfd: int | None) -> int | None:
    """How another's child ended, if the kernel still says: as a zombie, or from Linux 6.15 on."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[49])) if fields[0] == "Z" else None
    except (OSError, IndexError, ValueError):
        if pidfd is None:
            return None
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
    except OSError:
        return None
    known, status = struct.unpack("Q52xi", info)
    return os.waitstatus_to_exitcode(status) if known & _PIDFD_INFO_EXIT else None
