"""The scenario language: its models, its loader, its library, and what PyTorch does.

Imports nothing else of hangsim's. The faults are in `faults`, the kinds of step in `steps`, and
the seeded durations in `draws`, which alone needs numpy. `pytorch/` is below the language, and
`files/` above it.
"""

from .checks import matches
from .errors import ScenarioError
from .expectation import Expectation, Status, Symptom
from .faults import Fault
from .files.loader import library, load, parse_expectation, parse_fault, read, schema
from .files.overrides import parse_assignments
from .groups import Family, Layout
from .pytorch.launchers import LAUNCHER_GRACE_S
from .pytorch.timeouts import Timeout
from .ranks import RankSet
from .scenario import Cluster, Scenario, Stack, Timeouts
from .settings import Settings
from .steps import Step, walk
from .units import format_duration, format_size, parse_duration, parse_size

__all__ = [
    "LAUNCHER_GRACE_S",
    "Cluster",
    "Expectation",
    "Family",
    "Fault",
    "Layout",
    "RankSet",
    "Scenario",
    "ScenarioError",
    "Settings",
    "Stack",
    "Status",
    "Step",
    "Symptom",
    "Timeout",
    "Timeouts",
    "format_duration",
    "format_size",
    "library",
    "load",
    "matches",
    "parse_assignments",
    "parse_duration",
    "parse_expectation",
    "parse_fault",
    "parse_size",
    "read",
    "schema",
    "walk",
]
