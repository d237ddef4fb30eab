"""What torchrun's restart finds, and why it may not bring a job back."""

from dataclasses import dataclass
from typing import Literal

OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"

HEAD_START_S = 5.0
"""How long before the others a group's first rank must come, to replace the old NCCL id in time.

Processes start seconds apart, so ranks that a script brings there together race for the key. Five
of six such restarts failed. With a head start of 6 s, two of two got the new id.
"""

Hazard = Literal["old_keys", "old_dump_signal", "restarts_alone", "counts_differ"]


@dataclass(frozen=True)
class RestartRules:
    """Each agent counts its own restarts. It spends one when a worker of its own fails."""

    together: bool
    """Whether agents follow another's restart, for free. If not, a node restarts alone, at once."""
    keeps_store: bool
    """Whether the ranks' store is the agent's, and so holds what earlier attempts put there."""
    prefixes_keys: bool
    """Whether a rank's keys begin with its agent's count. The signal to dump never does."""

    def hazards(self, nodes: int, *, signals_dump: bool) -> list[Hazard]:
        holds: dict[Hazard, bool] = {
            "restarts_alone": nodes > 1 and not self.together,
            "old_keys": self.keeps_store and not self.prefixes_keys,
            "counts_differ": nodes > 1 and self.together and self.prefixes_keys,
            "old_dump_signal": self.keeps_store and signals_dump,
        }
        return [hazard for hazard, is_there in holds.items() if is_there]
