"""A /dev/shm of limited size for each node, in a mount namespace that only the job sees."""

import os
import shutil
from pathlib import Path

from . import linux


class PrivateShm:
    """Each node's /dev/shm. Only to be made inside a private mount namespace."""

    def __init__(self, scratch: Path, sizes: list[int | None]) -> None:
        self._folders = [scratch / f"shm{node}" for node in range(len(sizes))]
        for folder, size_bytes in zip(self._folders, sizes, strict=True):
            folder.mkdir()
            options = "" if size_bytes is None else _size_option(size_bytes)
            linux.mount("tmpfs", str(folder), "tmpfs", options=options)

    def enter(self, node: int) -> None:
        """Gives the calling process, and all that it starts, the node's /dev/shm."""
        linux.unshare(linux.NEW_MOUNTS)
        linux.mount(str(self._folders[node]), "/dev/shm", flags=linux.BIND)

    def resize(self, node: int, size_bytes: int) -> None:
        """The kernel refuses less than is in use, so the file system is then simply full."""
        folder = os.fspath(self._folders[node])
        size_bytes = max(size_bytes, shutil.disk_usage(folder).used)
        linux.mount("tmpfs", folder, flags=linux.REMOUNT, options=_size_option(size_bytes))

    def release(self) -> None:
        for folder in self._folders:
            linux.unmount(str(folder))


def _size_option(size_bytes: int) -> str:
    return f"size={max(size_bytes, 1)}"  # tmpfs takes 0 for no limit.
