"""What TensorRT-LLM's hang detector prints. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "hang_detected",
        "heartbeat_timeout",
        "Hang detected after {seconds} seconds",
        survivable=True,
        says="A hang detector saw no progress{length}",
        blames_nobody="the ranks that wait for a stuck one make no progress either.",
        advice=("Compare the ranks' stacks, which it prints next, and look for the odd one.",),
    ),
)
