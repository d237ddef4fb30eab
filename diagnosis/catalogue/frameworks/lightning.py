"""What Lightning's own launcher prints. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "lightning_failed",
        None,
        "[rank: {local_rank}] Child process with PID {pid} terminated with code {code}",
        role="alone",
        outside=True,
    ),
)
