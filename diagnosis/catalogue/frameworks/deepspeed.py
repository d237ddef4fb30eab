"""What DeepSpeed and its launcher print. Checked against its source, and public reports."""

from ..pytorch import wordings
from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "zero_order",
        "mismatch",
        "disagreement between rank0 and rank",
        "Detected a disagreement on list {_} between rank0",
        says="{who} found that ZeRO-3 gathered other parameters than rank 0 did",
        advice=(
            "Run the same modules in the same order on every rank: look for a branch that depends "
            "on the data. Give a block of experts to set_z3_leaf_modules.",
        ),
    ),
    Sign("deepspeed_start", None, "dist_world_size=", role="alone", outside=True),
    Sign("deepspeed_kill", None, *wordings("deepspeed_kill"), role="alone", outside=True),
    Sign("deepspeed_failed", None, "exits with return code = {code}", role="alone", outside=True),
)
