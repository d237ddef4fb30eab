"""The exceptions for a job that cannot be run."""

from hangsim.scenarios import ScenarioError


class UnsupportedError(RuntimeError):
    """This host cannot do what was asked. The message says why, and what would."""


class UnfitJobError(ScenarioError, UnsupportedError):
    """Another host would do no better. So it is bad input first, and never skips a test."""


class JobLostError(UnsupportedError):
    """The job did not start, or its keeper died. That may be its own doing, so no test skips."""


class UnfakeableError(UnsupportedError):
    """The job needs a real GPU for something. It is so on every host, so no test skips."""
