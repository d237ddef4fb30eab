"""Reproduce distributed PyTorch hangs, in a simulator and on real processes.

This package is the public API. Its folders are layers, and each imports only those after it: `cli`,
`reports`, `reviewing`, `experiments`, the engines `simulator` and `faultinject`, `diagnosis`, and
`scenarios`.

Names load on first use, so that importing hangsim (as pytest does for its plugin) costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .diagnosis import Run as Run
    from .diagnosis.postmortem import Diagnosis as Diagnosis
    from .diagnosis.postmortem import diagnose as diagnose
    from .experiments.comparison import Comparison as Comparison
    from .experiments.comparison import crosscheck as crosscheck
    from .faultinject.errors import UnsupportedError as UnsupportedError
    from .faultinject.exploring.result import Exploration as Exploration
    from .faultinject.exploring.search import explore as explore
    from .faultinject.injection import inject as inject
    from .faultinject.playing import run as run
    from .faultinject.recording.recorder import record as record
    from .reviewing import Review as Review
    from .reviewing import review as review
    from .scenarios import Scenario as Scenario
    from .scenarios import ScenarioError as ScenarioError
    from .scenarios import library as library
    from .scenarios import load as load
    from .simulator import simulate as simulate

_HOMES = {
    "Comparison": ".experiments.comparison",
    "Diagnosis": ".diagnosis.postmortem",
    "Exploration": ".faultinject.exploring.result",
    "Review": ".reviewing",
    "Run": ".diagnosis",
    "Scenario": ".scenarios",
    "ScenarioError": ".scenarios",
    "UnsupportedError": ".faultinject.errors",
    "crosscheck": ".experiments.comparison",
    "diagnose": ".diagnosis.postmortem",
    "explore": ".faultinject.exploring.search",
    "inject": ".faultinject.injection",
    "library": ".scenarios",
    "load": ".scenarios",
    "record": ".faultinject.recording.recorder",
    "run": ".faultinject.playing",
    "review": ".reviewing",
    "simulate": ".simulator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hangsim' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
