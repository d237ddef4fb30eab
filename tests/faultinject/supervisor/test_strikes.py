"""How a fault reaches its effect."""

import inspect
from typing import Literal

import pytest

from hangsim import faults
from hangsim.faultinject.agent.effects import EFFECTS
from hangsim.faultinject.supervisor.strikes import strike_of
from hangsim.scenarios.faults import FAULTS
from hangsim.scenarios.fields import Bandwidth, Duration, Limit

CLASSES = (getattr(faults, name) for name in faults.__all__)
KINDS = {kind.model_fields["fault"].default: kind for kind in CLASSES}


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_has_an_effect_that_takes_its_own_fields(name):
    own = set(KINDS[name].model_fields) - set(faults.Fault.model_fields)

    assert set(list(inspect.signature(EFFECTS[name].act).parameters)[2:]) == own


def test_fields_of_an_unknown_fault_are_scaled_by_their_units():
    class Flap(faults.Fault):
        fault: Literal["flap"] = "flap"
        down: Duration
        up: Limit | None = None
        pause: Duration | None = None
        rate: Bandwidth
        times: int

    flap = Flap(after="8s", down="1m", up="2s", rate="1MB/s", times=3)
    strike = strike_of(0, flap, time_scale=0.5, size_scale=0.25)

    assert strike.after_s == 4
    assert strike.parameters == {"down": 30, "up": 1, "pause": None, "rate": 500_000, "times": 3}
