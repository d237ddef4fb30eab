"""TORCH_DISTRIBUTED_DEBUG=DETAIL: before each collective, a roll call and a comparison on gloo."""

import numpy as np

from hangsim.scenarios.steps import Collective, Communication, Rooted

from ...processes.messages import Text, Trouble
from ...time.arrays import Action, Ints, Mask, by_rank
from ..channel import Meeting
from ..fingerprints import op_type
from . import rounds
from .context import Context
from .rounds import Algorithm


class DebugWrapper(Context):
    """c10d's ProcessGroupWrapper: a gloo group on which members compare their calls."""

    def check(self, step: Collective | Rooted) -> list[Action]:
        # Roots are not compared.
        changes: dict[str, object] = {"root": None} if isinstance(step, Rooted) else {}
        changes |= {} if step.wait else {"wait": True}
        blocking = step.model_copy(update=changes) if changes else step
        return self.call(blocking, self.group.seat_of, "check", rounds.RollCall())

    def finishers(self, meeting: Meeting[Algorithm]) -> Mask:
        through = super().finishers(meeting)
        names = np.array(["", *(call.fingerprint for call in self.calls)])
        numbers = self.running[meeting.rows].astype(np.int64)
        kind = np.unique(names, return_inverse=True)[1][numbers]
        differs = kind != kind[:, :1]
        mismatched: Mask = through & meeting.inside & differs.any(axis=1, keepdims=True)
        if mismatched.any():
            seats = meeting.seats(mismatched)
            other = np.where(differs, 0, differs.argmax(axis=1)[:, None])
            ranks = self.rank_of[seats]
            others = np.take_along_axis(numbers, other, axis=1)[mismatched]
            text = self._message(
                "mismatch",
                rank=self.group.index,
                other=by_rank(ranks, other[mismatched]),
                own=self._fingerprints(seats, numbers[mismatched]),
                others=self._fingerprints(seats, others),
            )
            self._ranks.fail_soon(ranks, Trouble("mismatch", text))
        return through & ~mismatched

    def _fingerprints(self, seats: Ints, numbers: Ints) -> Text:
        number = by_rank(self.rank_of[seats], numbers)
        sequence = by_rank(self.rank_of[seats], self.sequence(seats) - 1)

        def text(rank: int) -> str:
            step = self.calls[number(rank) - 1].step
            assert isinstance(step, Communication)
            fields = {"op": op_type(step.op), "numel": step.numel, "dtype": step.dtype}
            return self._message("fingerprint", seq=sequence(rank), **fields)(rank)

        return text
