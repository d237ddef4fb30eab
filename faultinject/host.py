"""What this host can do, found by trying."""

import functools
import importlib.metadata
import os
import subprocess
import sys
from dataclasses import dataclass

from hangsim.scenarios.pytorch.versions import release

from .errors import UnsupportedError
from .keeper.clock import library

_PROBE = """
import os, pathlib, sys, tempfile
from hangsim.faultinject.keeper import linux, network, shm
try:
    {}
except (OSError, network.NetworkError) as error:
    sys.exit(str(error))
"""
_MOUNT = (
    "with tempfile.TemporaryDirectory() as scratch: linux.unshare(linux.NEW_MOUNTS); "
    "memory = shm.PrivateShm(pathlib.Path(scratch), [4096]); memory.enter(0); memory.release()"
)
_CUT = (
    "linux.unshare(linux.NEW_NETWORK | linux.NEW_HOSTNAME); "
    "network.PrivateNetwork().cut(os.getpid(), 0, None, 0, None)"
)
_CLOCK_PROBE = (
    "from hangsim.faultinject.keeper.clock.probe import obstacle; print(obstacle() or '', end='')"
)
_SETTINGS = ("TORCH", "PYTORCH", "OMP_", "MKL_", "PYTHONHASHSEED", "PYTHONWARNINGS")
_OLDEST_FOR_EMULATION = "2.8"
#: Set to 1, it makes hangsim behave as on a host that forbids namespaces.
NO_NAMESPACES_VARIABLE = "HANGSIM_NO_NAMESPACES"


@dataclass(frozen=True)
class Ability:
    """Something that a host may be able to do. It is true if this one is."""

    #: Why it is missing, or None if the host has it.
    obstacle: str | None

    def __bool__(self) -> bool:
        return self.obstacle is None


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnsupportedError(
            f"Real processes need Linux, and this is {sys.platform}. `hangsim simulate` works here."
        )


@functools.cache
def torch_version() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def require_torch() -> str:
    require_linux()
    if (version := torch_version()) is None:
        raise UnsupportedError("Real processes need torch: pip install torch")
    return version


def imports_torch() -> bool:
    """Whether torch.distributed loads here, without the variables by which a job can break it."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    probe = python("import torch.distributed as dist; sys.exit(not dist.is_available())")
    return subprocess.run(probe, env=env, capture_output=True).returncode == 0


@functools.cache
def _gpus_in(visible: str | None) -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    if visible is None:
        return present
    return min(present, sum(bool(name) and name != "-1" for name in visible.split(",")))


def gpus() -> int:
    return _gpus_in(os.environ.get("CUDA_VISIBLE_DEVICES"))


def nccl() -> Ability:
    if not gpus():
        return Ability("this host has no NVIDIA GPU")
    if (torch_version() or "").endswith("+cpu"):
        return Ability("the installed torch is built without CUDA")
    return Ability(None)


def emulation() -> Ability:
    """Emulated groups are built on gloo's lazy connection."""
    version = torch_version()
    if version and release(version) < release(_OLDEST_FOR_EMULATION):
        return Ability(f"it needs torch {_OLDEST_FOR_EMULATION} or later, and this is {version}")
    return Ability(None)


def require_nccl() -> None:
    if not (ability := nccl()):
        raise UnsupportedError(
            f"The nccl backend cannot run: {ability.obstacle}. "
            "The backend nccl-emulated fails as NCCL does, on a CPU."
        )


def private_shm() -> Ability:
    return _namespace(_MOUNT)


def private_network() -> Ability:
    return _namespace(_CUT)


def fast_forward() -> Ability:
    if not library.SOURCE.exists() and not library.PATH.exists():
        return Ability(
            "its C library was not built. Install a C compiler such as gcc, and then hangsim "
            "again, with pip's --force-reinstall --no-cache-dir. It needs glibc, on x86-64 or arm64"
        )
    if library.is_out_of_date():
        return Ability(
            "its C library is not built from this clone's source. With a C compiler such as gcc "
            "installed, run `make library`"
        )
    return _try_the_clock()


@functools.cache
def _try_the_clock() -> Ability:
    env = {**os.environ, **library.variables(os.environ)}
    done = subprocess.run(python(_CLOCK_PROBE), env=env, capture_output=True, text=True)
    if done.returncode == 0:
        return Ability(done.stdout or None)
    reason = (done.stderr.strip().splitlines() or ["it was killed"])[-1]
    return Ability(f"a trial of its C library failed ({reason})")


def python(program: str, *arguments: str) -> list[str]:
    """A command for this interpreter with this import path, whatever its directory holds."""
    path = [os.path.abspath(entry) for entry in sys.path if entry]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}\n{program}", *arguments]


def _namespace(attempt: str) -> Ability:
    if os.environ.get(NO_NAMESPACES_VARIABLE, "0") not in ("", "0"):
        return Ability(f"{NO_NAMESPACES_VARIABLE} is set")
    return _try(attempt)


@functools.cache
def _try(attempt: str) -> Ability:
    done = subprocess.run(python(_PROBE.format(attempt)), capture_output=True, text=True)
    if done.returncode == 0:
        return Ability(None)
    reason = (done.stderr.strip().splitlines() or ["the attempt was killed"])[-1]
    return Ability(reason if reason.startswith("`") else f"namespaces are forbidden ({reason})")
