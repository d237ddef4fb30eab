"""A quota on /dev/shm that is kept in-process, for hosts that forbid a mount namespace.

It covers torch's shared tensors, in the ranks and their DataLoader workers. Use is measured from
what those processes have open or mapped, so other jobs on the machine do not count.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from ...protocol.plan import Plan
from .patching import Original, wrap


def set_quota(plan: Plan, node: int, size_bytes: int) -> None:
    draft = plan.path("shm", plan.host, str(node), f"quota.{os.getpid()}")
    draft.write_text(str(size_bytes))
    draft.replace(draft.with_name("quota"))


def fits(plan: Plan, node: int, size_bytes: int) -> bool:
    """Whether a segment of this size is within the node's quota, if it has one."""
    folder = plan.path("shm", plan.host, str(node), "quota").parent
    quota = plan.shm_bytes[node] if node < len(plan.shm_bytes) else None
    with contextlib.suppress(FileNotFoundError):
        quota = int((folder / "quota").read_text())
    for pid in (os.getpid(), os.getppid()):
        (folder / f"{pid}.pid").touch()
    if quota is None:
        return True
    segments: dict[int, int] = {}
    for user in folder.glob("*.pid"):
        segments.update(_segments(user.stem))
    return sum(segments.values()) + size_bytes <= quota


def _segments(pid: str) -> dict[int, int]:
    """Sizes by inode."""
    sizes = {}
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if " /dev/shm/" in line and "/sem." not in line:
                span, _, _, _, inode = line.split()[:5]
                start, end = span.split("-")
                sizes[int(inode)] = int(end, 16) - int(start, 16)
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith("/dev/shm/"):
                    status = link.stat()
                    sizes[status.st_ino] = status.st_size
    return sizes


def guard(plan: Plan, torch: Any) -> None:
    """Makes torch's shared tensors obey the quota."""

    def allocate(size_bytes: int) -> None:
        if not fits(plan, plan.node_of(int(os.environ.get("RANK", 0))), size_bytes):
            raise RuntimeError(
                f"unable to allocate shared memory(shm) for file </torch_{os.getpid()}_0_0>: "
                "No space left on device (28)"
            )

    def share(original: Original, storage: Any, *args: Any, **kwargs: Any) -> Any:
        if not storage.is_shared():
            allocate(storage.nbytes())
        return original(storage, *args, **kwargs)

    def create(original: Original, size_bytes: int) -> Any:
        allocate(size_bytes)
        return original(size_bytes)

    for strategy in ("fd", "filename"):
        wrap(torch.UntypedStorage, f"_share_{strategy}_cpu_", share)
        wrap(torch.UntypedStorage, f"_new_using_{strategy}_cpu", create)
