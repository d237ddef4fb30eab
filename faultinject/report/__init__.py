"""From the evidence to a Run: the first error, who waited for whom and where, and the notes.

May import `evidence`, `protocol`, `errors`, `scenarios` and `diagnosis`.
"""

from .observed import ObservedRun
from .run import build_run

__all__ = ["ObservedRun", "build_run"]
