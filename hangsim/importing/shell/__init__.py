"""Works out which commands a bash script would run, and with what words, without running it.

What only the cluster knows, such as a command's output, stays in the text as a mark (`doubts`).
May import `scenarios`.
"""

from .doubts import Doubts
from .script import Command, Shell

__all__ = ["Command", "Doubts", "Shell"]
