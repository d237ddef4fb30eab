"""The folder in which trials run, which goes even if the search is killed."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_JANITOR = 'cat >/dev/null; chmod -R u+rwx -- "$0"; rm -rf -- "$0"'
#: Short enough for the sockets below it, plain enough for a shell, and in no private /dev/shm.
_FIT_PARENT = re.compile(r"(?!/dev/shm)[\w/.-]{1,45}", re.ASCII)


class Workspace:
    """A temporary folder, and a process that removes it once nobody holds `sink` open.

    Each job's output goes to `sink`, and its keeper holds that until the job is gone. So nothing
    can write to the folder any more by the time that it is removed.
    """

    def __init__(self) -> None:
        usual = os.path.realpath(tempfile.gettempdir())
        parent = usual if _FIT_PARENT.fullmatch(usual) else "/tmp"
        self.root = Path(tempfile.mkdtemp(prefix="hangsim-", dir=parent))
        self._numbers = itertools.count(1)
        reader, self.sink = os.pipe()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.root],
            env={"PATH": os.confstr("CS_PATH") or os.defpath},
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(reader)

    def new_folder(self) -> Path:
        folder = self.root / f"{next(self._numbers):05}"
        folder.mkdir()
        return folder

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        os.close(self.sink)
        self._janitor.wait()
