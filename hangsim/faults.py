"""The faults, for Python: `Kill(ranks=2, at="all_reduce", nth=3)`."""

from .scenarios.faults import *  # noqa: F403
from .scenarios.faults import __all__ as __all__
