"""Puts a price on a job's settings: the GPU-hours that failures and checkpoints cost a month.

`downtime` finds how long a failure takes to end the job, and `renewal` turns that, with the job's
`pace` and its odds, into shares of wall time. `pricer` joins them for any variant of the job,
`levers` looks for better ones, and `appraisal` gathers what the review shows.
"""

from .appraisal import appraise

__all__ = ["appraise"]
