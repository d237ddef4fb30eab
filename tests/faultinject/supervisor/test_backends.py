"""How a script's variables become the profile of emulated NCCL."""

import os

from hangsim.faultinject.protocol.profile import brought_up_to_date
from hangsim.faultinject.supervisor.backends import script_profile


def test_rank_with_the_planned_variables_asks_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    planned = script_profile("2.13", os.environ)
    monkeypatch.setenv("RANK", "3")

    assert brought_up_to_date(planned, tmp_path / "questions") is planned
    assert not planned.watchdog.runs
    assert not list(tmp_path.iterdir())


def test_variable_that_cannot_be_read_counts_as_unset():
    env = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "soon", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}

    watchdog = script_profile("2.13", env).watchdog

    assert (watchdog.heartbeat_s, watchdog.ends) == (480, "communicator")
