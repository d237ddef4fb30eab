"""What Open MPI's mpirun prints."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "mpirun_failed",
        None,
        "noticed that process rank {rank} with PID {_}exited on signal {signal_number}",
        role="alone",
        outside=True,
    ),
)
