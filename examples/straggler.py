"""A barrier that says who is missing."""

from datetime import timedelta

import torch.distributed as dist

PATIENCE = timedelta(minutes=5)


def end_epoch(monitored: bool = True) -> str | None:
    """Returns what went wrong. The bug to try: a plain barrier's timeout names nobody."""
    dist.init_process_group("gloo")
    try:
        if monitored:
            dist.monitored_barrier(timeout=PATIENCE)
        else:
            dist.barrier(async_op=True).wait(PATIENCE)
    except RuntimeError as error:
        return str(error)
    finally:
        dist.destroy_process_group()
    return None
