import pytest

from hangsim.scenarios import Settings, Stack, Timeouts
from hangsim.scenarios.pytorch.versions import TABLE, facts, release


def settings(**stack):
    return Settings(Stack(**stack), Timeouts())


@pytest.mark.parametrize(
    ("backend", "torch", "seconds"),
    [("nccl", "2.0", 1800), ("nccl", "2.2", 600), ("gloo", "2.13", 1800)],
)
def test_default_timeout_depends_on_backend_and_release(backend, torch, seconds):
    assert settings(backend=backend, torch=torch).process_group.value_s == seconds


@pytest.mark.parametrize(
    ("torch", "launcher", "env", "mode"),
    [
        ("2.0", "none", {}, 0),
        ("2.0", "torchrun", {}, 1),
        ("2.0", "none", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}, 0),
        ("2.13", "none", {}, 3),
        ("2.13", "none", {"NCCL_ASYNC_ERROR_HANDLING": 0}, 0),
        ("2.13", "torchrun", {"NCCL_ASYNC_ERROR_HANDLING": 0}, 1),
        ("2.13", "torchrun", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}, 0),
    ],
)
def test_watchdog_mode_follows_release_launcher_and_variable(torch, launcher, env, mode):
    assert settings(torch=torch, launcher=launcher, env=env).watchdog.mode == mode


def test_variable_that_a_release_does_not_read_is_reported():
    env = {"TORCH_NCCL_BLOCKING_WAIT": 1}
    assert settings(torch="2.1", env=env).unused_variables == ["TORCH_NCCL_BLOCKING_WAIT"]
    assert settings(torch="2.2", env=env).unused_variables == []


def test_table_is_in_order_and_covers_every_release():
    for fact in {row.fact for row in TABLE}:
        since = [release(row.since) for row in TABLE if row.fact == fact]
        assert since == sorted(set(since))
        assert since[0] == (2, 0)
    assert facts("2.10").shm_pool_bytes != facts("2.1").shm_pool_bytes
