"""Errors in the stack's own words, for the failures that hangsim has to imitate."""

from __future__ import annotations

import sys

from .plan import Plan, Strike

CUDA_ERRORS = {
    "assert": "device-side assert triggered",
    "ecc": "uncorrectable ECC error encountered",
    "illegal_access": "an illegal memory access was encountered",
}


def text(plan: Plan, name: str, /, **fields: object) -> str:
    """Empty if the torch version has no such message."""
    return plan.wording[name][1].format(**fields) if name in plan.wording else ""


def exception(plan: Plan, name: str, /, **fields: object) -> Exception:
    module, _, name_in_it = (plan.wording[name][0] or "RuntimeError").rpartition(".")
    # The installed torch may be older than the one imitated, and lack the class.
    kind = getattr(sys.modules[module or "builtins"], name_in_it, RuntimeError)
    error: Exception = kind(text(plan, name, **fields))
    return error


def device_error(plan: Plan, strike: Strike) -> Exception:
    if strike.kind == "oom":
        return exception(plan, "oom", size="2.00 GiB")
    if strike.cuda_error == "unhandled":
        return exception(plan, "unhandled_cuda_error")
    return exception(plan, "cuda_error", error=CUDA_ERRORS[strike.cuda_error])
