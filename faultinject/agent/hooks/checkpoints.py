"""Follows the saving of checkpoints, down to the files that they are written to.

One call of `torch.save`, of distributed checkpoint's `save` or `async_save`, or of safetensors'
`save_file` is one `checkpoint` in the rank's record, however many others it makes itself. Its key
is the path, if the call names one.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ...protocol.record import DONE, NO_GROUP, NO_PEER, State
from ..effects.storage import FileWrite
from ..rank import Rank
from ..system.patching import Original, after_import, wrap
from ..worker import Worker
from . import tensors
from .optimizers import progress_of

_DCP = "torch.distributed.checkpoint"
_LOADS = (
    ("torch.serialization", "load"),
    (f"{_DCP}.state_dict_loader", "load"),
    ("safetensors.torch", "load_file"),
)
#: What safetensors says on a full disk. It opens its own file, so the kernel cannot be made to.
_NO_SPACE = "Error while serializing: I/O error: No space left on device (os error 28)"

_saving = threading.local()
#: The rank's count of calls, and the thread, when the script last saved to memory.
_in_memory: list[tuple[int, int]] = []


def install() -> None:
    after_import("torch.serialization", lambda module: wrap(module, "save", _torch_save))
    for name, function in _LOADS:
        after_import(name, functools.partial(wrap, name=function, around=_load))
    after_import("safetensors", lambda module: wrap(module, "serialize_file", _serialize_file))
    after_import("safetensors.torch", lambda module: wrap(module, "save_file", _save_file))
    after_import(f"{_DCP}.state_dict_saver", _follow_distributed)
    after_import(f"{_DCP}._async_process_executor", _follow_into_process)
    for name in ("filesystem", "_fsspec_filesystem"):
        after_import(f"{_DCP}.{name}", lambda it: wrap(it.FileSystem, "create_stream", _stream))


def _checkpoint(state: Any, where: Any, save: Callable[[], Any], skipped: Any = None) -> Any:
    rank = Rank.current
    if rank is None or is_within_save():
        return save()
    if not rank.reach("checkpoint"):
        return skipped
    tensors.offer(rank.schedule, state, "checkpoint")
    path = os.fspath(where) if isinstance(where, str | os.PathLike) else ""
    rank.calls.sweep()
    call = rank.calls.ring.begin("checkpoint", f"\t{path}", NO_GROUP, 0, NO_PEER, 0)
    outcome, _saving.is_on = State.FAILED, True
    try:
        result = save()
        outcome = DONE
        progress_of(rank).note("saved")
    finally:
        _saving.is_on = False
        rank.calls.ring.mark(call, outcome)
    return result


def _load(original: Original, *args: Any, **kwargs: Any) -> Any:
    loaded = original(*args, **kwargs)
    # Unpickling a tensor loads it too.
    if Rank.current and sys._getframe(2).f_globals.get("__name__") != "torch.storage":
        progress_of(Rank.current).note("loaded")
    return loaded


def is_within_save() -> bool:
    """Distributed checkpoint saves on threads of its own too."""
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_DCP):
        frame = frame.f_back
    return frame is not None or getattr(_saving, "is_on", False)


def _awaited() -> bool:
    """Whether a fault waits for this process to write."""
    agent = Rank.current or Worker.current
    return bool(agent and agent.schedule.waiting["write"])


@contextlib.contextmanager
def writing(file: Any) -> Iterator[FileWrite]:
    """Around the writing of an open file. Within it, all is to be flushed or closed."""
    agent = Rank.current or Worker.current
    assert agent is not None
    write = FileWrite(_descriptor(file))
    kept = None if write.fd is None else os.dup(write.fd)
    try:
        agent.schedule.offer("write", write)
        yield write
        if kept and write.finish:
            write.finish(kept)
    except Exception as error:
        if write.is_full:
            agent.errors.report(error)
        raise
    finally:
        if kept:
            os.close(kept)


def _descriptor(file: Any) -> int | None:
    try:
        fd: int = file.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    return fd if stat.S_ISREG(os.fstat(fd).st_mode) else None


def _torch_save(original: Original, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    def save() -> None:
        if not _awaited():
            original(obj, f, *args, **kwargs)
        elif not is_path:
            with writing(f):
                original(obj, f, *args, **kwargs)
        else:
            with _open(f, "wb") as file, writing(file) as write:
                path = f"/proc/self/fd/{write.fd}" if write.is_full else f
                original(obj, path, *args, **kwargs)

    rank, is_path = Rank.current, isinstance(f, str | os.PathLike)
    if is_path or _descriptor(f) is not None:
        if is_path and not os.access(os.path.dirname(f) or ".", os.W_OK):
            return original(obj, f, *args, **kwargs)  # torch has its own words for that.
        if _is_counted(f):
            return save()
        return _checkpoint(obj, f if is_path else getattr(f, "name", None), save)
    # Pickling a tensor saves it to memory too, in the old format.
    if rank and kwargs.get("_use_new_zipfile_serialization", True) and not is_within_save():
        _follow_open()
        _in_memory[:] = [(rank.calls.made, threading.get_ident())]
    return original(obj, f, *args, **kwargs)


def _is_counted(file: Any) -> bool:
    return isinstance(file, _CheckpointFile)


_open = open


@functools.cache
def _follow_open() -> None:
    wrap(builtins, "open", _opening)
    wrap(io, "open", _opening)


def _opening(original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """Lightning, for one, saves to memory. The file that it opens next is the checkpoint."""
    rank = Rank.current
    if rank is None or not _in_memory or mode not in ("wb", "xb"):
        return original(file, mode, *args, **kwargs)
    made, thread = _in_memory.pop()
    if thread == threading.get_ident() and made != rank.calls.made:
        return original(file, mode, *args, **kwargs)  # It was sent somewhere, and not stored.

    def open_() -> Any:
        if not _awaited():
            return original(file, mode, *args, **kwargs)
        return _CheckpointFile(io.FileIO(file, mode, opener=kwargs.get("opener")))

    return _checkpoint(None, file, open_) or original(file, mode, *args, **kwargs)


def struck_file(file: Any) -> Any:
    """What stands for a file that the script has just opened, if a fault waits for a write."""
    is_text = isinstance(file, io.TextIOWrapper)
    buffered = file.buffer if is_text else file
    if not (_awaited() and type(buffered) is io.BufferedWriter):
        return file
    if not is_text:
        return _CheckpointFile(buffered.detach())  # type: ignore[arg-type]
    encoding, errors = file.encoding, file.errors
    return io.TextIOWrapper(_CheckpointFile(file.detach().detach()), encoding, errors)


class _CheckpointFile(io.BufferedWriter):
    """What `open` returns, for a file that a fault waits for. Its first flush ends the write."""

    def __init__(self, raw: io.FileIO) -> None:
        super().__init__(raw)
        self._struck = contextlib.ExitStack()
        self._struck.enter_context(writing(self))

    def write(self, data: Any) -> int:
        with contextlib.ExitStack() as on_error:
            on_error.push(self._struck)
            written = super().write(data)
            on_error.pop_all()
        return written

    def flush(self) -> None:
        with self._struck:
            super().flush()


def _save_file(original: Original, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    return _checkpoint(tensors, filename, lambda: original(tensors, filename, *args, **kwargs))


def _serialize_file(original: Original, data: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """Under every `save_file`, and all that transformers calls."""

    def save() -> None:
        folder = os.path.dirname(filename) or "."
        if not (_awaited() and os.access(folder, os.W_OK)):
            original(data, filename, *args, **kwargs)
            return
        # Newer releases write beside the file and then rename, which unlinks an older draft.
        fd, draft = tempfile.mkstemp(prefix=".tmp", dir=folder)
        with _open(fd, "rb") as before:
            original(data, draft, *args, **kwargs)
            renames = not os.fstat(before.fileno()).st_nlink
        with _open(draft, "rb") as whole:
            content = whole.read()
        if not renames:
            os.unlink(draft)
        with _open(draft if renames else filename, "wb") as file, writing(file) as write:
            if write.is_full:
                if renames:
                    os.unlink(draft)
                raise sys.modules["safetensors"].SafetensorError(_NO_SPACE)
            file.write(content)
            file.flush()
        if renames:
            os.replace(draft, filename)

    return _checkpoint(None, filename, save)


def _follow_distributed(saver: Any) -> None:
    for name in ("save", "async_save", "save_state_dict"):
        if hasattr(saver, name):
            wrap(saver, name, _distributed_save)


def _distributed_save(original: Original, *args: Any, **kwargs: Any) -> Any:
    state = args[0] if args else kwargs.get("state_dict")
    where = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
    done: Future[None] = Future()
    done.set_result(None)
    skipped = done if original.__name__ == "async_save" else None
    return _checkpoint(state, where, lambda: original(*args, **kwargs), skipped)


@contextlib.contextmanager
def _stream(original: Original, system: Any, path: Any, mode: str) -> Iterator[Any]:
    with original(system, path, mode) as stream:
        if not ("w" in mode and _awaited()):
            yield stream
            return
        with writing(stream), contextlib.closing(stream):
            yield stream


def _follow_into_process(executor: Any) -> None:
    """`async_save` may leave the writing to a process, and the faults then go with the request."""

    def request(original: Original, identifier: Any, *args: Any) -> None:
        original(identifier, *args)
        identifier.strikes = Rank.current.schedule.hand_over("write") if Rank.current else []

    def execute(original: Original, *args: Any, **kwargs: Any) -> Any:
        if Worker.current:
            Worker.current.schedule.take_over(kwargs["checkpoint_request_id"].strikes)
        return original(*args, **kwargs)

    wrap(executor._CheckpointRequestIdentifier, "__init__", request)
    wrap(executor._AsyncCheckpointProcess, "_execute_save", execute)
