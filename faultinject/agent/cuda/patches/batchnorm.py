"""The operators of `SyncBatchNorm`, which torch has only for GPUs."""

from __future__ import annotations

import functools
from typing import Any

import torch


@functools.cache
def install() -> Any:
    """Returns the library, which the cache keeps alive: its kernels go when it does."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        name = f"batch_norm_{kernel.__name__}"
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
            library.impl(name, kernel, "CPU")
    return library


def stats(batch: Any, eps: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(_by_channel(batch), -1, correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(
    batch: Any,
    means: Any,
    invstds: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Any,
) -> tuple[Any, Any]:
    """`means` and `invstds` have a row for each rank."""
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(batch: Any, weight: Any, bias: Any, mean: Any, invstd: Any, eps: float) -> Any:
    scale = invstd if weight is None else invstd * weight
    result = (_channels_last(batch) - mean) * scale + (0 if bias is None else bias)
    return _like(batch, result)


def backward_reduce(
    gradient: Any, batch: Any, mean: Any, invstd: Any, weight: Any, *_: bool
) -> tuple[Any, ...]:
    gradient, centred = _by_channel(gradient), _by_channel(batch) - mean[:, None]
    total, moment = gradient.sum(-1), (gradient * centred).sum(-1)
    dtype = mean.dtype if weight is None else weight.dtype
    return total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)


def backward_elemt(
    gradient: Any,
    batch: Any,
    mean: Any,
    invstd: Any,
    weight: Any,
    total: Any,
    moment: Any,
    counts: Any,
) -> Any:
    along_batch = total + (_channels_last(batch) - mean) * invstd**2 * moment
    scale = invstd if weight is None else invstd * weight
    return _like(batch, (_channels_last(gradient) - along_batch / counts.sum()) * scale)


def _by_channel(batch: Any) -> Any:
    return batch.transpose(0, 1).flatten(1).to(torch.promote_types(batch.dtype, torch.float32))


def _channels_last(batch: Any) -> Any:
    return batch.movedim(1, -1)


def _like(batch: Any, channels_last: Any) -> Any:
    return torch.empty_like(batch).copy_(channels_last.movedim(-1, 1))
