"""What torch makes of the backend that init_process_group or new_group is given."""

from dataclasses import dataclass

from .versions import facts


@dataclass(frozen=True)
class BackendRules:
    """What a group gets for its backend string, in a job that has a GPU."""

    default_timeout_s: float
    has_nccl_default: bool
    """NCCL's default timeout holds only where the backend is given as exactly "nccl"."""
    gloo_beside_nccl: bool
    """Whether the group has both. gloo then connects as the group is made."""
    barrier_on_gloo: bool
    """With both backends and no device_id, a barrier is gloo's."""
    has_monitored_barrier: bool


def backend_rules(backend: str, torch: str, *, is_eager: bool) -> BackendRules:
    known = facts(torch)
    has_both = backend == "cuda:nccl,cpu:gloo" or (
        backend == "undefined" and known.undefined_backend_has_gloo
    )
    # With a device_id, torch fills in that device's backend.
    is_nccl = backend == "nccl" or (backend == "undefined" and is_eager and not has_both)
    has_gloo = has_both or backend == "cpu:gloo"
    return BackendRules(
        default_timeout_s=known.nccl_timeout_s if is_nccl else known.gloo_timeout_s,
        has_nccl_default=is_nccl,
        gloo_beside_nccl=has_both,
        barrier_on_gloo=has_both and not is_eager,
        has_monitored_barrier=backend == "gloo"
        or (has_gloo and known.monitored_barrier_on_any_cpu_backend),
    )
