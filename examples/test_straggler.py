import pytest
from straggler import end_epoch

from hangsim.faults import Delay

broken = pytest.param("barrier", marks=pytest.mark.xfail(strict=True, raises=AssertionError))


@pytest.mark.parametrize("op", ["monitored_barrier", broken], ids=["fixed", "broken"])
def test_straggler_is_named(faultinject, op):
    run = faultinject.run(
        lambda: end_epoch(monitored=op == "monitored_barrier"),
        ranks=4,
        faults=[Delay(ranks=2, at=op, duration="10m")],
        fast_forward=True,
    )

    run.expect(symptom="collective_timeout", culprits=[2], detected_within="6m")
    assert "Rank 2 failed to pass" in run.results[0]
