"""How a script's variables become the profile of emulated NCCL."""

import os

from hangsim.faultinject.protocol.profile import brought_up_to_date
from hangsim.faultinject.supervisor.backends import scenario_variables, script_profile
from hangsim.scenarios import Settings, Stack, Timeouts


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


def test_debugging_in_detail_turns_a_scripts_mode_0_into_3():
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}

    assert script_profile("2.13", env).watchdog.ends == "process"


def test_timing_is_read_as_torch_reads_a_flag():
    assert script_profile("2.13", {"TORCH_NCCL_ENABLE_TIMING": "Yes"}).recorder.is_timed
    assert not script_profile("2.13", {"TORCH_NCCL_ENABLE_TIMING": "no"}).recorder.is_timed
    rejected = script_profile("2.13", {"TORCH_NCCL_ENABLE_TIMING": "on"}).rejected_variable
    assert rejected == "TORCH_NCCL_ENABLE_TIMING"


def test_value_that_torch_rejects_reaches_it():
    env = {"TORCH_DIST_INIT_BARRIER": "true"}

    assert (
        env.items() <= scenario_variables("gloo", Settings(Stack(env=env), Timeouts()), 1).items()
    )


def test_scenarios_dumps_stay_in_its_own_folder_unless_it_names_a_place():
    def places(env):
        found = scenario_variables("nccl", Settings(Stack(env=env), Timeouts()), 1.0)
        return {value for name, value in found.items() if name.endswith("_TEMP_FILE")}

    assert places({}) == {"trace_rank_"}
    assert places({"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "/dumps/rank_"}) == {"/dumps/rank_"}
