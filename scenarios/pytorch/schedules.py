"""The order in which a pipeline's stage takes its forward and backward passes."""

from typing import Literal

ScheduleName = Literal["1f1b", "gpipe"]


def passes(schedule: ScheduleName, microbatches: int, stage: int, stages: int) -> list[bool]:
    """True for a forward pass, and False for a backward one, as `torch.distributed.pipelining`.

    Before a pass, a stage waits for its input and for its last output to be taken, in one batch.
    """
    ahead = microbatches if schedule == "gpipe" else min(microbatches, stages - stage)
    return [True] * ahead + [False, True] * (microbatches - ahead) + [False] * ahead
