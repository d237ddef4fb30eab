import pytest
from slow_load import start

from hangsim.faults import Delay

broken = pytest.param(False, marks=pytest.mark.xfail(strict=True, raises=AssertionError))


@pytest.mark.parametrize("wait_for_load", [True, broken], ids=["fixed", "broken"])
def test_slow_load_does_not_time_the_others_out(faultinject, wait_for_load):
    run = faultinject.run(
        lambda: start(wait_for_load),
        ranks=2,
        backend="nccl-emulated",
        faults=[Delay(ranks=0, at="slow_load:load_weights", duration="25m")],
        fast_forward=True,
    )

    run.expect(status="completed", symptom=None)
    assert run.results[1] == run.results[0]
