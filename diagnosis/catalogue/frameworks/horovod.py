"""What Horovod's stall inspector prints. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "horovod_stall",
        "collective_timeout",
        "are waiting for remainder of ranks for more than {seconds} seconds",
        role="wrapper",
        weak=True,
        stall=True,
        says="Horovod kept waiting for some ranks to submit a tensor",
    ),
    Sign("horovod_missing", None, "Stalled ranks: {missing}", "Missing ranks: {missing}"),
)
