"""Reviews a job's timeouts by simulating it: healthy, with a fault at each step, and mended.

`health`, `pace`, `probes`, `traps` and `order` each find out one thing about the job. `fixes`
builds on them, and `pricing` says what all of it costs. `reviewer` gathers that in a `result`,
which `wording` and `prices` put into rows of text. May import `experiments`, `simulator`,
`diagnosis` and `scenarios`.
"""

from .result import Review
from .reviewer import review

__all__ = ["Review", "review"]
