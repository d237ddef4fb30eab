"""What a trial makes of the parts of a job that are Lightning's, and not the user's."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.framework

JOB = Path(__file__).parents[3] / "examples" / "frameworks" / "with_lightning.py"
COMMAND = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", JOB, "{dir}"]
OPTIONS = {"fake_gpus": 2, "env": {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}}


def test_its_handler_of_sigterm_is_named(faultinject):
    words = r"false_success at with_lightning.py(?s:.*)A handler that lightning had set"
    with pytest.raises(AssertionError, match=words):
        faultinject.withstand(COMMAND, "signal optimizer_step=2 attempt=1", **OPTIONS)


def test_its_checkpoints_count_and_a_torn_one_is_never_read(faultinject):
    run = faultinject.withstand(COMMAND, "torn_write ranks=0 nth=4", **OPTIONS)
    run.expect(status="completed", restarts=1)
