"""What NCCL's parts ask of the GPUs around them."""

from __future__ import annotations

from .work import EmulatedWork


class GpuSide:
    """With no GPUs, the host waits at each call, and so there is nothing to do."""

    #: Whether the host can be blocked in a read-back, from which an abort would wake it.
    has_streams = False

    def launch(self, work: EmulatedWork) -> None:
        """The work is about to be put on its stream."""

    def dump(self) -> None:
        """What the monitor does when it is asked to."""
