import json

import pytest

from hangsim import ScenarioError, load
from hangsim.faults import Delay
from hangsim.scenarios import parse_assignments, parse_fault, schema

CLEAN = """\
cluster:
  nodes: 2
  ranks_per_node: 4
  shm: 64MiB
stack:
  backend: nccl
  torch: "2.10"
  env: {NCCL_RUNTIME_CONNECT: "0"}
groups:
  tp: {size: 4}
program:
  - {op: init}
  - {op: new_group, group: tp}
  - {op: work, name: load, takes: 30m}
  - op: loop
    times: 1000
    body:
      - {op: all_reduce, group: tp}
faults:
  - {fault: delay, ranks: 0, at: all_reduce, nth: 3, duration: 45s}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_load(content, *args):
        (tmp_path / "job.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return load("job.yaml", *args)

    return write_and_load


def refusal(action, *args):
    with pytest.raises(ScenarioError) as caught:
        action(*args)
    return str(caught.value)


def test_only_cluster_and_program_are_required():
    scenario = load({"cluster": {"nodes": 2}, "program": [{"op": "init"}]})
    stack, cluster = scenario.stack, scenario.cluster
    assert (stack.backend, stack.torch, stack.launcher) == ("nccl", "2.14", "torchrun")
    assert (cluster.intra_node, cluster.inter_node, cluster.shm) == ("nvlink", "infiniband", None)


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n  ", "\n\t"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.replace("30m", "00:30:00"),
        CLEAN.replace("30m", "0.5h"),
        CLEAN.replace("64MiB", "64M"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1,000"),
        CLEAN.replace("nccl", "NCCL"),
        CLEAN.replace("op: all_reduce", "op: AllReduce"),
        CLEAN.replace('"2.10"', "2.10"),
        CLEAN.replace('"2.10"', "2.10.1+cu128"),
        CLEAN.replace('"0"', "0"),
        CLEAN.replace(CLEAN.splitlines()[-1], "  - delay ranks=0 at=all_reduce nth=3 duration=45s"),
    ],
    ids=lambda _: "",
)
def test_files_as_people_type_them_give_the_clean_result(read, typed):
    assert read(typed) == read(CLEAN)
    assert read(typed).stack.torch == "2.10"


def test_json_is_accepted_and_a_scenario_survives_it(read):
    scenario = read(CLEAN)
    assert read(json.dumps(scenario.model_dump(mode="json"), indent="\t")) == scenario


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "30m",
            "25 mn",
            ':14: program[2].takes: "25 mn" is not a duration. Try 25m, 90s or 1h30m.',
        ),
        (
            "takes",
            "tkes",
            ':14: program[2].tkes: unknown key "tkes" for work. Did you mean "takes"?',
        ),
        ("stack:", "stak:", ':5: stak: unknown key "stak". Did you mean "stack"?'),
        ("op: all_reduce", "op: all_redcue", 'is not an op. Did you mean "all_reduce"?'),
        ("ranks: 0", "ranks: 8", ":20: faults[0].ranks: rank 8 is out of range. The cluster has"),
        (
            "reduce, group: tp",
            "reduce, group: pt",
            ':18: program[3].body[0].group: unknown group "pt"',
        ),
        (
            "at: all_reduce",
            "at: lod",
            ':20: faults[0].at: "lod" matches no step. Did you mean "load"?',
        ),
        ("size: 4", "size: 3", ":10: groups.tp: size times stride is 3, which does not divide 8"),
        (
            "  - {op: new_group, group: tp}\n",
            "",
            "Put {op: new_group, group: tp} before this step.",
        ),
        ("  - {op: init}\n", "", ":12: program[0]: new_group comes before init."),
        (
            "  shm: 64MiB",
            "  nodes: 3",
            ':4: cluster.nodes: the key "nodes" is repeated (first at job',
        ),
        ('"2.10"', "1.13", ":7: stack.torch: torch 1.13 is not known. Use a version from 2.0 to"),
        ('"0"', "maybe", ':8: stack.env.NCCL_RUNTIME_CONNECT: "maybe" is not a whole number'),
        ("op: all_reduce,", "op: broadcast, root: 4,", "root counts within the group. Use 0 to 3."),
        ("op: all_reduce,", "op: send, peer: 1,", "rank 1 would be its own peer."),
        (", duration: 45s", "", ":20: faults[0].duration: this key is missing."),
        ("nth: 3", "after: 3s", "at and after are both triggers. Keep one."),
        ("{op: init}", "{op: init", "this is not valid YAML"),
        ("{size: 4}", "4", "4 could be a size or a rank. Write {size: 4}"),
        ("nodes: 2", "nodes: 1000000", "4,000,000 ranks are too many. The limit is 1,048,576."),
        ("cluster:", "version: 2\ncluster:", "A newer file needs a newer hangsim."),
    ],
)
def test_a_mistake_gets_its_place_its_value_and_the_way_out(read, right, wrong, message):
    said = refusal(read, CLEAN.replace(right, wrong))
    assert said.startswith("job.yaml:")
    assert message in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("just words", "this is no scenario"),
        (b"name: \xff\xfe", "not UTF-8"),
        ("#" * 1_000_001, "over the limit of 1,000,000 bytes"),
        ("a: " + "[" * 5000, "nested more than 32 deep"),
        ("a: &a [*a]", "nested more than 32 deep"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)),
            "more than 200,000 values, aliases expanded",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_files_beyond_the_limits_are_refused(read, content, message):
    assert message in refusal(read, content)


def test_group_of_one_rank_survives_being_loaded_again(read):
    scenario = read(CLEAN.replace("{size: 4}", "[0]"))
    assert load(scenario) == scenario


def test_unknown_name_suggests_the_nearest_in_the_library():
    assert 'Did you mean "rank0-slow-load"?' in refusal(load, "rank0-slowload")


def test_overrides_reach_keys_named_steps_and_list_items(read):
    sets = ["timeouts.process_group=2h", "load.takes={median: 1m, p99: 2m}", "faults[0].nth=7"]
    scenario = read(CLEAN, parse_assignments(sets, "--set"))
    assert scenario.timeouts.process_group == 7200
    assert scenario.program[2].takes.p99 == 120
    assert scenario.faults[0].nth == 7


def test_null_override_brings_the_default_back(read):
    assert read(CLEAN, parse_assignments(["cluster.shm=null"], "--set")).cluster.shm is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"load.takes": "10:00"}, "--set load.takes: program[2].takes: "),
        ({"lod.takes": "1m"}, 'is no key and no step\'s name. Did you mean "load"?'),
        ({"faults.3.nth": 1}, "faults has 1 items"),
        ({"cluster.nodes.count": 1}, 'cluster.nodes is "2", which has no "count"'),
        ({"stack.torch": 2.10}, 'could be "2.1" or "2.10"'),
    ],
)
def test_a_bad_override_is_blamed_and_not_the_file(read, overrides, message):
    said = refusal(read, CLEAN, overrides)
    assert said.startswith("--set ")
    assert message in said


def test_changing_a_scenario_drops_its_expectation():
    assert load("rank0-slow-load").expect.status == "failed"
    assert load("rank0-slow-load", {"seed": 1}).expect is None
    assert load("rank0-slow-load", faults=["hang ranks=1"]).expect is None


def test_a_fault_is_the_same_in_yaml_on_the_command_line_and_in_python(read):
    fault = Delay(ranks=0, at="all_reduce", nth=3, duration="45s")
    assert read(CLEAN).faults == (fault,)
    assert parse_fault("delay ranks=0 at=all_reduce nth=3 duration=45 s") == fault
    assert parse_fault(str(fault)) == fault


def test_schema_describes_the_file_as_it_is_typed():
    described = schema()
    assert described["required"] == ["cluster", "program"]
    assert "string" in described["$defs"]["Delay"]["properties"]["duration"]["type"]


@pytest.mark.parametrize(
    "fields", ["{op: work, takes: 1, ranks: 0,2-3}", "{op: work, takes: 1,500}"]
)
def test_comma_that_splits_a_value_is_named_as_the_cause(tmp_path, fields):
    (tmp_path / "job.yaml").write_text(f"cluster: {{nodes: 4}}\nprogram: [{fields}]\n")
    with pytest.raises(ScenarioError, match=r"job.yaml:2: .* a comma made"):
        load(tmp_path / "job.yaml")


def test_json_as_other_programs_write_it(read):
    steps = [{"op": "init"}, {"op": "work", "name": "a // b", "takes": 1.0, "ranks": 1.0}]
    job = {"version": 1.0, "name": "go 🚀", "cluster": {"nodes": 2.0}, "program": steps}
    scenario = read(f"// exported\n{json.dumps(job)}  // the end")
    assert (scenario.version, scenario.name, scenario.world_size) == (1, "go 🚀", 2)
    assert (scenario.program[1].name, list(scenario.program[1].ranks)) == ("a // b", [1])


def test_half_of_an_escaped_emoji_becomes_the_replacement_character(read):
    assert read('name: "go \\ud83d"\n' + CLEAN).name == "go \N{REPLACEMENT CHARACTER}"
