"""How often a cluster fails, in what ways, and how long a restart takes."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from .errors import Mistake, quoted
from .faults import FAULTS
from .fields import Duration, Model, choose

_DAY_S = 86400
_MOST_PER_1000_NODE_DAYS = 1e9

STOPPING_FAULTS = (
    "kill",
    "hang",
    "freeze",
    "error",
    "exit",
    "oom",
    "cuda_error",
    "kernel_hang",
    "partition",
    "hold_gil",
    "node_loss",
    "signal",
)
"""Those that stop a rank for good, wherever they strike it."""

MIXES = {
    # The 419 unplanned interruptions in Table 5 of "The Llama 3 Herd of Models" (arXiv 2407.21783).
    # The paper counts causes. Which fault each cause looks like is this project's guess.
    "llama3": {
        "cuda_error": 245,  # faulty GPU 148, HBM3 72, SRAM 19, thermal interface 6
        "error": 62,  # software bug 54, silent data corruption 6, dependency 2
        "kill": 46,  # host maintenance 32, other parts of the host 14
        "partition": 42,  # switch or cable 35, NIC 7
        "kernel_hang": 17,  # GPU system processor
        "hang": 7,  # NCCL watchdog timeout, cause unknown
    },
}


def _number(value: object, what: str, most: float = math.inf) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not (0 <= number <= most and math.isfinite(number)):
        raise ValueError(f"{quoted(value)} is not {what}.")
    return number


def _rate(value: object) -> float:
    what = "a number of failures from 0 to 1e9. Meta measured 6.5 and 2.34"
    return _number(value, what, _MOST_PER_1000_NODE_DAYS)


def _mix(given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping):
        name = choose(given, [*MIXES, *STOPPING_FAULTS], "a mix of failures")
        given = MIXES.get(name, {name: 1})
    weights: dict[str, float] = {}
    for key, weight in given.items():
        try:
            fault = choose(key, FAULTS, "a fault")
            if fault not in STOPPING_FAULTS:
                stopping = ", ".join(name for name in STOPPING_FAULTS if name in FAULTS)
                raise ValueError(
                    f"{fault} need not stop a job, so it has no price. Use {stopping}."
                )
            if fault in weights:
                raise ValueError(f"{fault} is given twice. Keep one.")
            weights[fault] = _number(weight, "a weight. Give a number, such as 0.7 or 70", 1e15)
        except ValueError as error:
            raise Mistake((key,), str(error)) from None
    if not any(weights.values()):
        raise ValueError("no fault has a weight. Write it like {kill: 0.7, hang: 0.3}.")
    return weights


_MIX_SCHEMA = {"type": ["string", "object"], "additionalProperties": {"type": "number"}}


class Failures(Model):
    """What a review needs to put a price on a job's settings. A simulation leaves it out."""

    per_1000_node_days: Annotated[float, BeforeValidator(_rate)]
    mix: Annotated[dict[str, float], BeforeValidator(_mix), WithJsonSchema(_MIX_SCHEMA)] = Field(
        {"kill": 1.0}, description="Faults and their weights, or llama3."
    )
    restart: Duration = Field(300.0, description="From the job's end until it trains again.")

    def rate(self, nodes: int) -> float:
        """Failures a second."""
        return nodes * self.per_1000_node_days / 1000 / _DAY_S

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.mix.values())
        return {fault: weight / total for fault, weight in self.mix.items() if weight}
