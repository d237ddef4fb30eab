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


@pytest.mark.parametrize(
    ("stack", "seconds"),
    [
        ({"backend": "cuda:nccl,cpu:gloo"}, 1800),
        ({"backend": "CPU:gloo, cuda:NCCL", "eager_init": True}, 1800),
        ({"backend": "cuda:nccl"}, 1800),
        ({"backend": "undefined"}, 1800),
        ({"backend": "undefined", "eager_init": True}, 600),
    ],
)
def test_only_the_plain_word_nccl_gets_ten_minutes(stack, seconds):
    found = settings(**stack)
    assert found.uses_nccl
    assert found.process_group.value_s == found.group_timeout("tp", None).value_s == seconds


@pytest.mark.parametrize(
    ("torch", "nccl"), [("2.8", "2.27.3"), ("2.10", "2.27.5"), ("2.14", "2.30.7")]
)
def test_each_release_has_the_nccl_of_its_wheel(torch, nccl):
    assert facts(torch).nccl_version == nccl
