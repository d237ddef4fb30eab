"""When work ends that a fault has interrupted."""

import pytest

from hangsim.faultinject.agent.tracking.damage import Damage


@pytest.mark.parametrize(
    ("holds", "end"),
    [
        ([], 200),
        ([(110, 150)], 240),
        ([(10, 50), (210, 250)], 200),
        ([(90, 130)], 230),
        ([(110, 150), (120, 160), (125, 130)], 250),
        ([(110, 150), (230, 240)], 250),
    ],
)
def test_only_the_time_held_during_the_work_comes_on_top(holds, end):
    assert Damage(holds=holds).end_of_work(began=100, takes_s=100) == end
