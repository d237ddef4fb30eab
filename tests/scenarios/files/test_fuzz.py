"""Whatever is typed, the answer is a scenario or a ScenarioError, and what loads simulates."""

import contextlib

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hangsim import ScenarioError, library, load, simulate
from hangsim.scenarios import Cluster, Fault, Scenario, Stack, parse_assignments, parse_fault, read
from hangsim.scenarios.faults import FAULTS

fuzz = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
WORDS = st.sampled_from(
    [
        "0",
        "1",
        "3",
        "-1",
        "1e400",
        "0s",
        "9h",
        "null",
        "[]",
        "{}",
        "[[1]]",
        "{a: b}",
        "'",
        "*a",
        "init",
    ]
) | st.text(max_size=6)
KEYS = sorted({key for kind in Fault.__subclasses__() for key in kind.model_fields} - {"fault"})
SETTABLE = [
    *Scenario.model_fields,
    *(f"cluster.{key}" for key in Cluster.model_fields),
    *(f"stack.{key}" for key in Stack.model_fields),
    *("stack.env.NCCL_IB_TIMEOUT", "groups.a", "timeouts.store", "program.0", "program.2.size"),
    *(
        "program.2.root",
        "program.3.times",
        "program.3.body",
        "load_model.takes",
        "load_model.ranks",
    ),
]


def loads_or_is_refused(*args):
    try:
        scenario = load(*args)
    except ScenarioError as error:
        return bool(str(error))
    with contextlib.suppress(ScenarioError):
        return simulate(scenario).world_size == scenario.world_size
    return True


@fuzz
@given(st.sampled_from(library()), st.floats(0, 1), st.integers(0, 12), WORDS)
def test_damaged_files(tmp_path_factory, name, place, length, word):
    text = read(name)
    at = text.index("cluster:") + int(place * (len(text) - text.index("cluster:")))
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes((text[:at] + word + text[at + length :]).encode())
    assert loads_or_is_refused(path)


@fuzz
@given(st.sampled_from(SETTABLE), WORDS)
def test_overrides(key, value):
    with contextlib.suppress(ScenarioError):
        assert loads_or_is_refused(
            "rank0-slow-load", parse_assignments([f"{key}={value}"], "--set")
        )


@fuzz
@given(st.sampled_from(FAULTS) | WORDS, st.dictionaries(st.sampled_from(KEYS), WORDS, max_size=3))
def test_fault_specs(kind, fields):
    spec = " ".join([kind, *(f"{key}={value}" for key, value in fields.items())])
    with contextlib.suppress(ScenarioError):
        assert parse_fault(spec).fault in FAULTS
    assert loads_or_is_refused("rank0-slow-load", None, [spec])
