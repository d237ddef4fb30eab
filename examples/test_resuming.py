import pytest
from resuming import train

from hangsim.faults import Hang, Kill

broken = pytest.param(Kill, False, marks=pytest.mark.xfail(strict=True, raises=AssertionError))


@pytest.mark.parametrize(
    ("fault", "restore_optimizer"),
    [(Kill, True), (Hang, True), broken],
    ids=["killed", "hung", "broken"],
)
def test_lost_rank_does_not_change_the_weights(faultinject, tmp_path, fault, restore_optimizer):
    undisturbed = faultinject.run(lambda: train(tmp_path / "a.pt"), ranks=2, fast_forward=True)

    run = faultinject.run(
        lambda: train(tmp_path / "b.pt", restore_optimizer),
        ranks=2,
        faults=[fault(ranks=1, optimizer_step=4)],
        launcher="torchrun",
        max_restarts=1,
        fast_forward=True,
        deadline="1h",
    )

    run.expect(status="completed", restarts=1, culprits=[1])
    assert run.results == undisturbed.results
