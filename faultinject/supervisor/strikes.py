"""Turns a fault into the strike that an agent takes. It knows no fault by its name."""

from typing import Any, get_args

from hangsim.scenarios import Fault, parse_duration
from hangsim.scenarios.units import parse_bandwidth

from ..protocol.plan import Strike


def strike_of(
    index: int, fault: Fault, *, time_scale: float = 1.0, size_scale: float = 1.0
) -> Strike:
    """A fault's own fields go along by name, and its durations and bandwidths are made real.

    The scales are the real seconds, and the real bytes of a tensor, for each of the scenario's.
    """
    parameters = fault.model_dump(mode="json", exclude=set(Fault.model_fields))
    for name, value in parameters.items():
        annotation = type(fault).model_fields[name].rebuild_annotation()
        if value and _is_read_by(parse_duration, annotation):
            parameters[name] = value * time_scale
        elif value and _is_read_by(parse_bandwidth, annotation):
            parameters[name] = value / time_scale * size_scale
    return Strike(
        index,
        fault.fault,
        ranks=None if fault.ranks is None else list(fault.ranks),
        at=fault.at_op or fault.at,
        nth=fault.nth,
        after_s=fault.after and fault.after * time_scale,
        optimizer_step=fault.optimizer_step,
        repeat=fault.repeat,
        parameters=parameters,
        attempt=fault.attempt,
    )


def _is_read_by(parser: object, annotation: Any) -> bool:
    """A field's unit shows only in the validator that its type carries, optional or not."""
    is_its_validator = getattr(annotation, "func", None) is parser
    return is_its_validator or any(_is_read_by(parser, each) for each in get_args(annotation))
