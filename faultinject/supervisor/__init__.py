"""In the caller's process: plans a job, has a keeper launch it, watches it and ends it.

`observe` takes a `JobSpec` and returns its Run. May import `report`, `host` and all below them; of
the agent, only what the `effects` declare.
"""

from .supervision import Interrupted, observe

__all__ = ["Interrupted", "observe"]
