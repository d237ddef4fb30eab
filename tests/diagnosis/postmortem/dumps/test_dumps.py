"""Flight Recorder dumps: real ones from gloo, and made-up ones in NCCL's form."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from hangsim.diagnosis.postmortem import diagnose
from hangsim.scenarios import ScenarioError

REAL = Path(__file__).parents[2] / "samples" / "flight-recorder"
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}


def entry(seq, *, group="0", op="all_reduce", done=True, size=8):
    return {
        "process_group": (group, "undefined"),
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
    }


def dumped(folder, entries_of_ranks, groups=GROUPS):
    for rank, entries in entries_of_ranks.items():
        config = {name: {"ranks": str(ranks)} for name, ranks in groups.items() if rank in ranks}
        content = {"version": "2.4", "pg_config": config, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(content))
    return diagnose(folder)


DONE, STUCK = [entry(1)], [entry(1), entry(2, done=False)]


@pytest.mark.parametrize("form", ["pickle", "json"])
def test_real_dumps_show_the_rank_that_skipped_a_collective(form):
    diagnosis = diagnose(REAL / form)
    assert (diagnosis.symptom, diagnosis.culprits, diagnosis.confidence) == (
        "mismatch",
        [2],
        "high",
    )
    assert (diagnosis.op, diagnosis.seq, diagnosis.backend) == ("all_reduce", 5, "gloo")


def test_stack_in_a_dump_gives_the_line_of_the_script():
    assert "called at train.py:7" in diagnose(REAL / "pickle").evidence[1].text


@pytest.mark.parametrize("ranks", [[0], [2], [1, 2]])
def test_too_few_dumps_name_nobody(ranks):
    assert diagnose(REAL / "pickle" / f"rank_{rank}" for rank in ranks).culprits == []


def test_dumps_name_the_culprit_of_logs_that_cannot(tmp_path):
    shutil.copytree(REAL / "json", tmp_path / "dumps")
    (tmp_path / "job.out").write_text("Timed out waiting 4000ms for recv operation to complete")
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.symptom, diagnosis.timeout_s) == ("collective_timeout", 4)
    assert (diagnosis.culprits, diagnosis.seq) == ([2], 5)


def test_rank_that_never_enqueued_the_call_is_the_culprit(tmp_path):
    diagnosis = dumped(tmp_path, {0: STUCK, 1: DONE, 2: STUCK, 3: STUCK})
    assert (diagnosis.symptom, diagnosis.culprits) == ("collective_timeout", [1])
    assert (diagnosis.seq, diagnosis.timeout_s) == (2, 600)


def test_absent_rank_is_not_surely_the_culprit_while_another_left_no_dump(tmp_path):
    diagnosis = dumped(tmp_path, {0: STUCK, 1: DONE, 2: STUCK})
    assert (diagnosis.culprits, diagnosis.confidence) == ([1], "medium")
    assert "no dump of rank 3" in diagnosis.explanation


def test_rank_that_waits_in_another_group_is_a_victim(tmp_path):
    in_pair = [*DONE, entry(1, group="2", done=False)]
    assert dumped(tmp_path, {0: STUCK, 1: STUCK, 2: in_pair, 3: DONE}).culprits == [3]


def test_groups_entered_in_different_orders_are_a_cycle(tmp_path):
    entries = {rank: [entry(1, group=name, done=False)] for rank, name in enumerate("01")}
    diagnosis = dumped(tmp_path, entries, {"0": [0, 1], "1": [0, 1]})
    assert (diagnosis.culprits, diagnosis.cause) == ([0, 1], "cycle")


def test_only_rank_without_a_dump_is_the_culprit(tmp_path):
    assert dumped(tmp_path, {0: STUCK, 1: STUCK, 2: STUCK}).culprits == [3]


def test_nobody_is_named_when_all_enqueued_the_same_call(tmp_path):
    diagnosis = dumped(tmp_path, dict.fromkeys(range(4), STUCK))
    assert (diagnosis.symptom, diagnosis.culprits) == ("collective_timeout", [])


def test_dumps_of_a_healthy_job_show_no_failure(tmp_path):
    uneven = {rank: [entry(1, op="all_to_all", size=rank)] for rank in range(4)}
    assert dumped(tmp_path, uneven).symptom is None


def test_list_that_torch_2_2_dumps_is_read(tmp_path):
    for rank, last in enumerate((2, 2, 1)):
        entries = [
            {"pg_id": 0, "seq_id": seq, "profiling_name": "nccl:broadcast", "state": state}
            for seq, state in zip(range(1, last + 1), ("completed", "scheduled"), strict=False)
        ]
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(entries, protocol=2))
    assert diagnose(tmp_path).culprits == [2]


@pytest.mark.parametrize("protocol", [2, 5])
def test_loading_a_dump_runs_no_code(protocol, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": [MakesAFile()]}, protocol))
    with pytest.raises(ScenarioError, match="more than plain data"):
        diagnose(tmp_path / "rank_0")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ((REAL / "pickle" / "rank_0").read_bytes()[:900], "no Flight Recorder dump"),
        ((REAL / "json" / "rank_0.json").read_bytes()[:900], "no Flight Recorder dump"),
        (pickle.dumps({"loss": 2.5}), "no list of entries"),
        (json.dumps({"entries": [{"state": 3}]}).encode(), "an entry's state"),
        (b'{"entries": ' + b"[" * 200_000, "nested too deeply"),
        (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "a key that is no string"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "no list of entries"),
    ],
    ids=["cut pickle", "cut json", "other data", "wrong type", "deep json", "deep key", "far memo"],
)
def test_bad_dump_is_refused_with_the_reason(content, problem, tmp_path):
    (tmp_path / "rank_0").write_bytes(content)
    with pytest.raises(ScenarioError, match=f"rank_0: .*{problem}"):
        diagnose(tmp_path / "rank_0")


def test_dump_whose_name_has_no_rank_is_refused(tmp_path):
    shutil.copy(REAL / "pickle" / "rank_0", tmp_path / "trace.pkl")
    with pytest.raises(ScenarioError, match="End its name in the rank"):
        diagnose(tmp_path / "trace.pkl")


def transfer(number, op, own, peer, *, group="0", done=False):
    name = f"{op} {own}{'->' if op == 'send' else '<-'}{peer}"
    return entry(0, group=group, op=name, done=done) | {"is_p2p": True, "p2p_seq_id": number}


def pending(*seqs, **fields):
    return [entry(seq, done=False, **fields) for seq in seqs]


def test_rank_still_in_calls_that_its_peers_finished_has_a_failed_gpu(tmp_path):
    ahead = [entry(1), entry(2), *pending(3)]
    diagnosis = dumped(tmp_path, {0: ahead, 1: ahead, 2: pending(1, 2, 3), 3: ahead})
    assert (diagnosis.culprits, diagnosis.confidence, diagnosis.cause) == ([2], "high", "failed")
    assert "Xid" in diagnosis.next_steps[0]


@pytest.mark.parametrize(("count", "culprits"), [(9, [0]), (7, [1])], ids=["finished", "behind"])
def test_torchs_counts_tell_what_became_of_a_peer_without_active_calls(tmp_path, count, culprits):
    for rank, entries in enumerate((pending(8, 9, group="5"), [])):
        config = {"0": {"ranks": "[0, 1]"}, "5": {"ranks": "[0, 1]"}}
        last = {"0": 3, "1": count if rank else 9}
        status = {key: {"last_enqueued_collective": seq} for key, seq in last.items()}
        entries = [each | {"pg_id": 1} for each in entries]
        content = {"entries": entries, "pg_config": config, "pg_status": status}
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(content))
    assert diagnose(tmp_path).culprits == culprits


def test_rank_that_a_dead_peer_left_half_way_is_not_blamed(tmp_path):
    finished = [entry(1), entry(2)]
    assert dumped(tmp_path, {0: STUCK, 1: finished, 2: finished}).culprits == [3]


def test_rank_that_finished_the_call_after_the_others_gave_up_was_late(tmp_path):
    def at(seconds, entries):
        return [each | {"time_created_ns": seconds * 10**9} for each in entries]

    late = at(5, DONE) + at(700, [entry(2)])
    assert dumped(tmp_path, {0: at(5, STUCK), 1: late}, {"0": [0, 1]}).culprits == [1]


def test_gpu_that_never_began_the_call_is_known_with_timing_on(tmp_path):
    started = [*DONE, STUCK[1] | {"state": "started"}]
    assert dumped(tmp_path, {0: started, 1: STUCK, 2: started, 3: started}).culprits == [1]


def test_wait_is_followed_through_a_pipeline_and_a_collective(tmp_path):
    groups = {"0": list(range(6)), "1": [1, 3, 5], "2": [4, 5]}
    entries = dict.fromkeys(range(6), DONE)
    entries[1] = [*DONE, transfer(1, "recv", 0, 1, group="1")]
    entries[3] = [*DONE, transfer(1, "recv", 1, 2, group="1")]
    entries[5] = [*DONE, *pending(1, group="2")]
    assert dumped(tmp_path, entries, groups).culprits == [4]


@pytest.mark.parametrize(
    ("answer", "culprits"),
    [
        ([], [1]),
        ([transfer(1, "recv", 1, 0)], [0, 1]),
        ([transfer(1, "send", 1, 0)], []),
        ([transfer(1, "send", 1, 0, done=True)], []),
    ],
    ids=["idle", "receives too", "is sending", "has sent"],
)
def test_receiver_waits_for_a_peer_that(tmp_path, answer, culprits):
    entries = ([transfer(1, "recv", 0, 1)], answer)
    numbered = [[each | {"record_id": 0} for each in own] for own in entries]
    diagnosis = dumped(tmp_path, dict(enumerate(numbered)), {"0": [0, 1]})
    assert (diagnosis.symptom, diagnosis.culprits) == ("collective_timeout", culprits)
    assert "from rank 1" in diagnosis.evidence[0].text


@pytest.mark.parametrize(("done", "symptom"), [(True, None), (False, "collective_timeout")])
def test_transfers_of_a_batch_have_the_state_of_the_batch(tmp_path, done, symptom):
    batch = entry(0, op="coalesced", done=done) | {"is_p2p": True, "p2p_seq_id": 1}
    entries = {0: [transfer(1, "send", 0, 1), transfer(1, "recv", 0, 1), batch], 1: []}
    assert dumped(tmp_path, entries, {"0": [0, 1]}).symptom == symptom


def test_calls_queued_in_different_orders_are_a_cycle(tmp_path):
    calls = [*pending(1), *pending(1, group="1")]
    diagnosis = dumped(tmp_path, {0: calls, 1: calls[::-1]}, {"0": [0, 1], "1": [0, 1]})
    assert (diagnosis.culprits, diagnosis.cause) == ([0, 1], "cycle")


def test_call_that_holds_up_the_rest_is_shown_though_it_names_nobody(tmp_path):
    across, stuck = pending(1, group="1"), pending(1, group="2")
    groups = {"0": [0, 1, 2], "1": [0, 1], "2": [1, 2]}
    diagnosis = dumped(tmp_path, {0: across, 1: stuck + across, 2: stuck}, groups)
    assert (diagnosis.culprits, "Ranks 1-2 had not" in diagnosis.explanation) == ([], True)


def test_of_two_ranks_without_a_dump_the_one_that_logged_a_wait_is_a_victim(tmp_path):
    assert dumped(tmp_path, {0: STUCK, 1: STUCK}).culprits == []
    (tmp_path / "job.out").write_text("[rank3]: RuntimeError: Connection closed by peer [a]:1")
    assert diagnose(tmp_path).culprits == [2]


@pytest.mark.parametrize(
    ("entries", "advice"),
    [
        ({0: STUCK, 1: DONE, 2: DONE, 3: DONE}, "if rank == 0"),
        (dict.fromkeys(range(4), pending(1)), "NCCL_P2P_DISABLE"),
    ],
)
def test_dumps_get_the_advice_that_fits(tmp_path, entries, advice):
    assert advice in dumped(tmp_path, entries).next_steps[0]


def test_real_dumps_of_a_hung_kernel_need_timing_to_name_its_rank():
    untimed = diagnose(REAL / "kernel-hang")
    assert (untimed.symptom, untimed.culprits) == ("collective_timeout", [])
    assert "TORCH_NCCL_ENABLE_TIMING=1" in untimed.next_steps[0]
    assert diagnose(REAL / "kernel-hang-timed").culprits == [1]


def test_several_ranks_without_a_dump_are_only_suspects(tmp_path):
    diagnosis = dumped(tmp_path, {0: STUCK, 1: STUCK})
    assert diagnosis.culprits == []
    assert "suspect ranks 2-3, which left no dump" in diagnosis.explanation
    assert "every node's log" in diagnosis.next_steps[0]
