"""How the imitated torch release behaves, and how the job has configured it."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

_TRUE = ("1", "y", "yes", "t", "true")


@dataclass(frozen=True)
class Profile:
    """All times are real seconds."""

    nccl_version: str
    default_timeout_s: float
    error_handling: int
    silent_when_unhandled: bool
    blocking_wait: bool
    blocking_wait_raises: bool
    pause_s: float
    heartbeat_s: float | None
    dump_on_timeout: bool
    nonblocking_timeout_s: float | None
    bootstrap_retry_s: float
    runtime_connect: bool
    eager_p2p_shares_communicator: bool
    shm_pool_bytes: int
    ib_retry_s: float | None
    intra_node: str
    inter_node: str

    def with_variables(self) -> Profile:
        """As the environment stands at init, once launcher and script have had their say."""
        heartbeat_s = _number("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", self.heartbeat_s or 0)
        dump_wait_ms = _number("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", self.pause_s * 250)
        mode = _number("NCCL_ASYNC_ERROR_HANDLING", self.error_handling)
        is_nonblocking = _flag("TORCH_NCCL_USE_COMM_NONBLOCKING", False)
        return dataclasses.replace(
            self,
            error_handling=int(_number("TORCH_NCCL_ASYNC_ERROR_HANDLING", mode)),
            blocking_wait=_flag("TORCH_NCCL_BLOCKING_WAIT", _flag("NCCL_BLOCKING_WAIT", False)),
            pause_s=4 * dump_wait_ms / 1000,
            heartbeat_s=heartbeat_s if _flag("TORCH_NCCL_ENABLE_MONITORING", True) else None,
            dump_on_timeout=_flag("TORCH_NCCL_DUMP_ON_TIMEOUT", self.dump_on_timeout),
            nonblocking_timeout_s=(
                _number("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800) if is_nonblocking else None
            ),
            runtime_connect=self.runtime_connect and _flag("NCCL_RUNTIME_CONNECT", True),
        )


def _flag(name: str, default: bool) -> bool:
    return os.environ[name].strip().lower() in _TRUE if name in os.environ else default


def _number(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else default
