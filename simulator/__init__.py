"""A model of ranks, the store, communicators, watchdogs and launchers, in SimPy's virtual time.

Imports `scenarios` and `diagnosis`, never torch. Start reading at `job.py`, which wires the parts
together. The folders are layers, and each imports only those before it: `time`, `cluster`,
`processes`, `c10d`, `launchers`, `program`, `reporting`, then `job.py` and `simulation.py`, and
last `studies`. A part tells those above it of something through a `Hook`.
"""

from .entry import simulate

__all__ = ["simulate"]
