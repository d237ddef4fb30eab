"""Reviews a job's timeouts by simulating it: healthy, with a fault at each step, and mended.

`health`, `probes` and `traps` each find out one thing about the job, and `fixes` builds on them.
`reviewer` gathers all in a `result`, which `wording` puts into rows of text. May import
`experiments`, `simulator`, `diagnosis` and `scenarios`.
"""

from .result import Review
from .reviewer import review

__all__ = ["Review", "review"]
