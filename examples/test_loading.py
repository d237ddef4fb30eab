import pytest
import torch
from loading import run_epoch

from hangsim.faults import ShmQuota

broken = pytest.param(False, marks=pytest.mark.xfail(strict=True, raises=AssertionError))


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="a full /dev/shm is a SIGBUS, not an error")
@pytest.mark.parametrize("check_shm", [True, broken], ids=["fixed", "broken"])
def test_epoch_ends_under_a_small_shm(faultinject, check_shm):
    run = faultinject.run(
        lambda: run_epoch(check_shm),
        ranks=2,
        faults=[ShmQuota(size="1MiB")],
        fast_forward=True,
        deadline="10m",
    )

    run.expect(status="completed")
    assert run.results == [2 * 4 * 2**20] * 2
