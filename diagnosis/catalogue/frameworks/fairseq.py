"""What fairseq raises when its ranks part ways."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "fairseq_out_of_sync",
        "mismatch",
        "Unable to unpickle data from other workers",
        echoes=("UnpicklingError",),
        says="{who} read another call's bytes in all_gather_list: the ranks were out of sync",
    ),
)
