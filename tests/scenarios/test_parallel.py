import pytest

from hangsim import ScenarioError, load
from hangsim.scenarios import read

JOB = """cluster: {nodes: 4, ranks_per_node: 8}
parallel: {TP: 4, pp: 2, dp: Auto}
program:
  - {op: init}
  - {op: all_reduce, group: dp}
  - {op: all_reduce, group: tp, size: 1MB}
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def test_first_dimension_varies_fastest_and_auto_takes_the_rest(job):
    scenario = load(job)
    members = [scenario.layout(name).members(5) for name in ("tp", "pp", "dp")]
    assert members == [[4, 5, 6, 7], [1, 5], [5, 13, 21, 29]]
    assert load(scenario, {"cluster.nodes": 8}).layout("dp").size == 8


def test_groups_that_are_used_are_made_after_init_and_only_once(job):
    made = [(step.op, step.group) for step in load(load(job)).program[:4]]
    assert made == [("init", None), ("new_group", "tp"), ("new_group", "dp"), ("all_reduce", "dp")]


def test_error_after_the_added_steps_names_its_own_line(job):
    job.write_text(JOB.replace("1MB", "big"))
    with pytest.raises(ScenarioError, match=r"job.yaml:6: .*not a size"):
        load(job)


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"parallel.pp": "auto"}, "only one size can be auto"),
        ({"parallel.pp": 3}, "multiply to 12, which does not divide 32"),
        ({"parallel.dp": 2}, "multiply to 16, and the cluster has 32"),
        ({"parallel.sp": 2}, '"sp" is not a kind of parallelism'),
        ({"groups.tp": {"size": 2}}, 'parallel has "tp" too'),
    ],
)
def test_mesh_that_does_not_fit_is_refused(job, overrides, problem):
    with pytest.raises(ScenarioError, match=problem):
        load(job, overrides)


def test_llama_sized_job_takes_25_lines():
    assert len(read("llama-405b").splitlines()) <= 25
    assert load("llama-405b").world_size == 16_384
