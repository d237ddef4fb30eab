"""What became of a job and why: the Run, the wait-for graph, and the stack's messages.

Imports only `scenarios`. Both engines report through this package, and judge by its `causality`
and `vote`, so their Runs compare. `postmortem` reads real logs and dumps; it builds on all the
rest, and is imported only when asked for.
"""

from .catalogue.messages import render, wording_of
from .catalogue.signs import classify
from .causality import LOGGED, SIMULATED, SUPERVISED, ErrorOrder, ErrorStamp
from .explanation import awaited, explain
from .grammar import predicate
from .run import (
    Attempt,
    EndedBy,
    Event,
    Fate,
    FaultRow,
    Mode,
    RankRow,
    Run,
    Span,
    Wait,
    first_error_row,
    fold,
    status_of,
)
from .vote import Vote, minority
from .waitgraph import Blame, WaitGraph

__all__ = [
    "LOGGED",
    "SIMULATED",
    "SUPERVISED",
    "Attempt",
    "Blame",
    "EndedBy",
    "ErrorOrder",
    "ErrorStamp",
    "Event",
    "Fate",
    "FaultRow",
    "Mode",
    "RankRow",
    "Run",
    "Span",
    "Vote",
    "Wait",
    "WaitGraph",
    "awaited",
    "classify",
    "explain",
    "first_error_row",
    "fold",
    "minority",
    "predicate",
    "render",
    "status_of",
    "wording_of",
]
