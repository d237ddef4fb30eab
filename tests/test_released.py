"""What has been released keeps working. Add to `released/`; never change or remove from it."""

import inspect
import json
from pathlib import Path

import pytest
from typer.main import get_command

import hangsim
import hangsim.faults
from hangsim.cli import app
from hangsim.pytest_plugin import FaultInjector

RELEASED = Path(__file__).with_name("released")
API = json.loads((RELEASED / "api.json").read_text())


def public(name):
    found = {"hangsim": hangsim, "faultinject": FaultInjector}[name.split(".")[0]]
    for part in name.split(".")[1:]:
        found = getattr(found, part)
    return found


def fields(saved, prefix=""):
    """Every key of some JSON, at any depth."""
    if isinstance(saved, list):
        return {field for item in saved for field in fields(item, prefix)}
    if not isinstance(saved, dict):
        return set()
    inner = (fields(value, f"{prefix}{key}.") for key, value in saved.items())
    return {prefix + key for key in saved}.union(*inner)


def test_every_export_is_pinned():
    exported = {f"hangsim.{name}" for name in hangsim.__all__}
    exported |= {f"hangsim.faults.{name}" for name in hangsim.faults.__all__}
    assert exported <= set(API["python"])


@pytest.mark.parametrize("name", API["python"])
def test_names_keep_their_arguments(name):
    found, released = public(name), API["python"][name]
    if inspect.isfunction(found):
        parameters = inspect.signature(found).parameters
        assert list(parameters)[: len(released)] == released
        added = list(parameters.values())[len(released) :]
        assert all(parameter.default is not parameter.empty for parameter in added)
    else:
        assert set(released) <= set(getattr(found, "model_fields", ()))


@pytest.mark.parametrize("name", API["commands"])
def test_commands_keep_their_flags(name):
    command = get_command(app).commands[name]
    assert set(API["commands"][name]) <= {flag for each in command.params for flag in each.opts}


@pytest.mark.parametrize("path", sorted(RELEASED.glob("scenario-*.yaml")), ids=lambda p: p.stem)
def test_released_scenario_opens_and_ends_as_it_expects(path):
    """It expects its restart to work, which takes a store that is new."""
    scenario = hangsim.load(path)
    own_store = hangsim.load(scenario, {"stack.env.TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})
    assert hangsim.simulate(own_store).unmet(scenario.expect) == []


@pytest.mark.parametrize("path", sorted(RELEASED.glob("run-*.json")), ids=lambda p: p.stem)
def test_saved_run_opens_whole(path):
    saved = json.loads(path.read_text())
    reopened = json.loads(hangsim.Run.from_json(path.read_text()).to_json())
    assert {key: reopened[key] for key in saved} == saved


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("run-v1-simulated", lambda logs: hangsim.simulate(RELEASED / "scenario-v1.yaml")),
        ("review-v1", lambda logs: hangsim.review("subgroup-default-timeout")),
        ("diagnosis-v1", lambda logs: hangsim.diagnose([logs])),
    ],
)
def test_json_keeps_its_fields(name, make, tmp_path):
    hangsim.simulate("broadcast-watchdog-timeout", logs=tmp_path)
    released = json.loads((RELEASED / f"{name}.json").read_text())
    assert fields(released) <= fields(json.loads(make(tmp_path).to_json()))
