import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hangsim import ScenarioError, load, simulate
from hangsim.importing import import_files, is_job_file

SAMPLES = {path.name: path.read_text() for path in Path(__file__).with_name("samples").iterdir()}
RECORDING = """recorded: {ranks: 2, took: 5s}
cluster: {ranks_per_node: 2}
stack: {backend: gloo, framework: lightning}
timeouts: {process_group: 30m}
program:
  - {op: init}
  - {op: work, name: download, takes: 2s, ranks: 0}
  - {op: store_set, key: ready, ranks: 0}
  - {op: store_get, key: ready, ranks: 1}
  - {op: loop, times: 3, body: [{op: all_reduce}]}
"""
PIPELINE = """cluster: {ranks_per_node: 2}
monitors: [{timeout: 5m}]
groups: {pp: {stride: 1}}
program:
  - {op: init}
  - {op: work, name: load, takes: 2s, ranks: 0}
  - {op: new_group, group: pp}
  - {op: work, name: forward, takes: 1s, ranks: 0}
  - {op: send, group: GROUP, peer: next}
  - {op: recv, group: GROUP, peer: previous, ranks: 1}
  - {op: barrier}
"""


def test_accelerates_yaml(imported):
    job, result = imported(config_yaml=SAMPLES["accelerate.yaml"])
    assert (job.cluster.nodes, job.cluster.ranks_per_node, job.layout("dp").size) == (4, 8, 16)
    assert (job.stack.launcher, job.stack.rendezvous) == ("torchrun", "c10d")
    assert "# config.yaml:3 num_machines" in result.text
    assert "reduce_scatter" in result.text


def test_accelerates_command_line_comes_before_its_yaml(imported):
    script = "accelerate launch --config_file x/config.yaml --num_machines 8 a.py"
    job, result = imported(script, config_yaml=SAMPLES["accelerate.yaml"])
    assert (job.cluster.nodes, job.cluster.ranks_per_node, result.notes) == (8, 4, [])


def test_deepspeeds_json_gives_the_layout_and_implies_a_size(imported):
    job, result = imported(ds_json=SAMPLES["deepspeed.json"])
    assert [job.layout(name).size for name in ("tp", "pp", "dp")] == [2, 4, 8]
    assert "cluster.nodes" in result.guesses
    assert "microbatches: 8," in result.text


def test_deepspeeds_json_may_have_comments_and_whole_numbers_with_a_point(imported):
    _, result = imported(ds_json='{\n  // sharded\n  "zero_optimization": {"stage": 3.0}\n}')
    assert "reduce_scatter" in result.text


def test_json_that_the_script_writes_itself_is_read(imported):
    config = '{"tensor_parallel": {"autotp_size": $TP}}'
    write = f"TP=2; C=ds_$SLURM_JOB_ID.json\ncat > $C <<EOF\n{config}\nEOF"
    job, result = imported(f"{write}\ndeepspeed --num_gpus 4 a.py --deepspeed $C")
    assert (job.parallel["tp"], result.notes) == (2, [])
    assert "# job.sbatch:4 tensor_parallel.autotp_size" in result.text


def test_pytorchjob_among_other_manifests(imported):
    job, result = imported(job_yaml=SAMPLES["pytorchjob.yaml"])
    assert (job.cluster.nodes, job.cluster.ranks_per_node) == (4, 4)
    assert (job.cluster.shm, job.cluster.inter_node) == (16 * 2**30, "socket")
    assert (job.stack.rendezvous, job.stack.max_restarts) == ("c10d", 5)
    assert (job.timeouts.job, job.timeouts.process_group, result.notes) == (7200, 3600, [])


def test_pod_that_mounts_no_shm_has_a_containers_64_mib(imported):
    job, result = imported(job_yaml=SAMPLES["pytorchjob.yaml"].replace("/dev/shm", "/scratch"))
    assert (job.cluster.shm, "cluster.shm" in result.guesses) == (64 * 2**20, True)


def test_pod_on_the_hosts_ipc_has_the_hosts_shm(imported):
    pod = SAMPLES["pytorchjob.yaml"].replace("/dev/shm", "/scratch")
    job, _ = imported(job_yaml=re.sub(r"( +)containers:", r"\1hostIPC: True\n\g<0>", pod))
    assert job.cluster.shm is None


def test_into_widens_a_recording_and_keeps_its_mark(imported):
    Path("recorded.yaml").write_text(RECORDING)
    script = "#SBATCH -N 4 --gres=gpu:8\nsrun torchrun --nnodes 4 --nproc 8 a.py"
    job, _ = imported(script, into="recorded.yaml")
    assert [str(step.ranks) for step in job.program[1:4]] == ["0", "0", "1-31"]
    assert (job.stack.backend, job.timeouts.process_group, job.recorded.ranks) == ("nccl", 1800, 2)
    assert simulate(job).status == "completed"


@pytest.mark.parametrize(("group", "copies"), [("null", "stages"), ("pp", "pp")])
def test_into_fills_the_cluster_with_copies_of_a_pipeline(imported, group, copies):
    Path("recorded.yaml").write_text(PIPELINE.replace("GROUP", group))
    job, result = imported("torchrun --nnodes 2 --nproc 3 a.py", into="recorded.yaml")
    steps = {step.name: step for step in job.program}
    assert job.layout(copies).groups() == [[0, 1], [2, 3], [4, 5]]
    assert [list(steps[name].ranks) for name in ("load", "forward")] == [[0], [0, 2, 4]]
    assert (job.monitors[0].timeout, simulate(job).status) == (300, "completed")
    assert "3 copies of its 2 ranks" in result.notes[0]


def test_scenario_is_no_job_file(imported):
    with pytest.raises(ScenarioError, match="use --into"):
        imported(recorded_yaml=RECORDING)
    assert not is_job_file("recorded.yaml")


SCRAPS = [
    *"\"'$(){}[]\\\n#=:- &|<>`0",
    "$((",
    "${",
    "--",
    "-1",
    "9" * 30,
    "\U000f0001",
    "\x1b",
    "null",
    "²",
]


@pytest.mark.parametrize("name", sorted(SAMPLES))
@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(SCRAPS)), max_size=3
    )
)
def test_damaged_file_gives_a_scenario_that_loads_or_a_clear_error(tmp_path, name, edits):
    text = SAMPLES[name]
    for share, length, scrap in edits:
        at = int(share * len(text))
        text = text[:at] + scrap + text[at + length :]
    (tmp_path / name).write_text(text)
    result = None
    with contextlib.suppress(ScenarioError):
        result = import_files([str(tmp_path / name)], "job")
    assert result is None or load(result.data).guessed
