"""Compares what two runs have saved: tensors by value, and anything else by bytes.

torch is not imported, and no class that a file names is. So a file of `cuda` tensors, or of the
job's own objects, is read on any machine, and reading it runs nothing.
"""

import collections
import contextlib
import io
import json
import pickle
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

#: The floating-point types, by torch's names for their storages and by safetensors' own.
_FLOATS = {"Double": "f8", "Float": "f4", "Half": "f2", "F64": "f8", "F32": "f4", "F16": "f2"}
_BFLOAT16 = ("BFloat16", "BF16")
#: Distributed checkpoint's index, which has a random id in it.
_INDEX = ".metadata"


@dataclass(frozen=True)
class SavedFile:
    """A file or a folder that a run left."""

    path: Path
    #: The run's own folder. Its name is no difference.
    folder: Path


def difference(healthy: SavedFile, other: SavedFile, tolerance: float) -> str | None:
    """What sets the other apart, to follow its name. `tolerance` is a share of a tensor's size."""
    if not other.path.exists():
        return "is missing"
    if healthy.path.is_dir():
        for inner in sorted(each.name for each in healthy.path.iterdir()):
            pair = (SavedFile(each.path / inner, each.folder) for each in (healthy, other))
            if found := difference(next(pair), next(pair), tolerance):
                return f"has {inner}, which {found}" if found != "is missing" else f"lacks {inner}"
        return None
    if other.path.is_dir():
        return "is a folder"
    if healthy.path.name == _INDEX and any(healthy.path.parent.glob("*.distcp")):
        return None
    if _content(healthy) == _content(other):
        return None
    expected, found_values = _values(healthy), _values(other)
    if expected is None:
        return "has other bytes"
    if found_values is None:
        return "cannot be read"
    names = [*expected, *(name for name in found_values if name not in expected)]
    gaps = {name: _gap(expected, found_values, name, tolerance) for name in names}
    differing = [f"{name or 'its value'}{gap}" for name, gap in gaps.items() if gap is not None]
    if not differing:
        return None
    more = f", and in {len(differing) - 1} more" * (len(differing) > 1)
    return f"differs in {differing[0]}{more}"


def _gap(expected: dict[str, Any], found: dict[str, Any], name: str, share: float) -> str | None:
    if name not in expected or name not in found:
        return " (missing)" if name in expected else " (extra)"
    one, other = expected[name], found[name]
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return None if repr(one) == repr(other) else f" ({other!r:.30}, not {one!r:.30})"
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return " (another shape or type)"
    if one.dtype.kind != "f":
        return None if np.array_equal(one, other) else ""
    allowed = share * float(np.abs(one[np.isfinite(one)]).max(initial=0))
    with np.errstate(all="ignore"):
        if np.allclose(one, other, rtol=0, atol=allowed, equal_nan=True):
            return None
        return f" (by {np.abs(one - other).max():.2g})"


def _content(saved: SavedFile) -> bytes:
    return saved.path.read_bytes().replace(bytes(saved.folder), b"{dir}")


def _values(saved: SavedFile) -> dict[str, Any] | None:
    """Each leaf by its path. None unless it is a whole file of `torch.save` or of safetensors."""
    read = _safetensors if saved.path.suffix == ".safetensors" else _torch_file
    # A damaged pickle can raise nearly anything.
    with contextlib.suppress(Exception):
        return {
            name: value.replace(str(saved.folder), "{dir}") if isinstance(value, str) else value
            for name, value in _leaves(read(saved.path), "", set())
        }
    return None


def _safetensors(path: Path) -> object:
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    found = {"__metadata__": header.pop("__metadata__", {})}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        values = _array(content[start + begin : start + end], entry["dtype"], end - begin)
        found[name] = {"": values, "shape": str(entry["shape"])}
    return found


def _torch_file(path: Path) -> object:
    with zipfile.ZipFile(path) as archive:
        if archive.infolist()[0].header_offset:
            raise ValueError("it is several archives in a row, and only the last would be read")
        return _TorchReader(archive).load()


def _array(content: bytes, kind: str, count: int) -> np.ndarray[Any, Any]:
    if kind in _BFLOAT16:
        return np.frombuffer(np.frombuffer(content, "u2").astype("u4") << 16, "f4")
    return np.frombuffer(content, _FLOATS.get(kind) or f"V{len(content) // max(count, 1) or 1}")


class _Inert:
    """Stands for any class or function that a pickle names, and keeps what it is given."""

    def __new__(cls, *arguments: object) -> "_Inert":
        inert = super().__new__(cls)
        vars(inert).update(parts=list(arguments), items={})
        return inert

    def __setstate__(self, state: object) -> None:
        vars(self)["parts"].append(state)

    def __setitem__(self, key: object, value: object) -> None:
        vars(self)["items"][key] = value

    def append(self, item: object) -> None:
        vars(self)["parts"].append(item)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{vars(self)['parts']}"


class _TorchReader(pickle.Unpickler):
    """Reads `torch.save`'s archive, with an array for each tensor."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._top = archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._top}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _tensor
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type(name, (_Inert,), {})

    def persistent_load(self, described: Any) -> Any:
        _, storage, key, _, count = described
        content = self._archive.read(f"{self._top}/data/{key}")
        return _array(content, storage.__name__.removesuffix("Storage"), count)


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: object) -> Any:
    """A view counts for its own values, and not for all of its storage."""
    strides = [each * storage.itemsize for each in stride]
    start = min(offset * storage.itemsize, storage.nbytes)
    return np.ndarray(size, storage.dtype, storage, start, strides)


def _leaves(value: Any, name: str, around: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in around:
        return
    inner: dict[Any, Any]
    if isinstance(value, _Inert):
        inner = {**dict(enumerate(vars(value)["parts"])), **vars(value)["items"]}
    elif isinstance(value, list | tuple | dict):
        inner = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        yield name, sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        return
    for key, each in inner.items():
        yield from _leaves(each, f"{name}.{key}".strip("."), around | {id(value)})
