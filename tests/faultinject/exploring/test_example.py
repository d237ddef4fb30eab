"""Each of the example's flaws, met by one fault. benchmarks/explore.py has the search find them."""

import re
from pathlib import Path

import pytest

TRAINER = Path(__file__).parents[3] / "examples" / "trainer.py"
COMMAND = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
COMMAND += [TRAINER, "--out", "{dir}"]
OPTIONS = {"fake_gpus": 2, "same": ["{dir}/model.pt"]}
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}

CASES = {
    "torn-checkpoint": (
        "torn_write ranks=0 nth=3",
        "failed_recovery",
        "torch.save(state, path)",
        "read {dir}/checkpoint.pt, and failed",
    ),
    "forgets-optimizer": (
        "kill ranks=0 optimizer_step=4",
        "wrong_result",
        'torch.load(path, map_location="cuda")',
        "an optimizer that had no state",
    ),
    "long-timeout": (
        "hang ranks=1 optimizer_step=2",
        "silent_hang",
        "init_process_group(",
        "under a timeout of 168h",
    ),
    "endless-poll": (
        "storage_stall ranks=0",
        "silent_hang",
        "time.sleep(5)",
        "no timeout ended that",
    ),
    "exits-0": (
        "signal optimizer_step=1 attempt=1",
        "false_success",
        "def on_preemption",
        "after 1 of its 6 steps",
    ),
    "swallows-errors": (
        "disk_full ranks=0 nth=5",
        "false_success",
        "except (OSError",
        "without {dir}/model.pt",
    ),
    "stale-lock": (
        "kill ranks=0 optimizer_step=4",
        "failed_recovery",
        "touch(exist_ok=False)",
        "FileExistsError",
    ),
}


@pytest.mark.parametrize("flaw", CASES)
def test_flaw_is_found_at_its_line(faultinject, flaw):
    fault, kind, source, words = CASES[flaw]
    with pytest.raises(AssertionError, match=re.escape(words)) as failure:
        faultinject.withstand(COMMAND, fault, env=OWN_STORE | {"FLAWS": flaw}, **OPTIONS)
    found, line = re.match(r"(\w+) at trainer.py:(\d+)", str(failure.value)).groups()
    assert found == kind
    assert source in TRAINER.read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("fault", sorted({case[0] for case in CASES.values()}))
def test_sound_trainer_withstands_the_same_fault(faultinject, fault):
    run = faultinject.withstand(COMMAND, fault, env=OWN_STORE, stock=True, **OPTIONS)
    run.expect(status="completed", restarts=1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang ranks=1 at=all_gather", "NCCL builds communicators"),
        ("storage_stall ranks=0 nth=5", "No other rank had a collective left"),
        (
            ["kill ranks=0 optimizer_step=4", "hang ranks=1 optimizer_step=4 attempt=2"],
            "No other rank had a collective left",
        ),
    ],
)
def test_hang_that_no_timeout_of_torchs_covers_is_stock(faultinject, fault, words):
    with pytest.raises(AssertionError, match=rf"silent_hang \(stock\).*\n.*{words}"):
        faultinject.withstand(COMMAND, fault, env=OWN_STORE, stock=True, **OPTIONS)


def test_checkpoint_that_is_saved_while_nccl_aborts_is_stock(faultinject):
    # Whether the rank finishes its save in that second is a race, on real GPUs too.
    run = faultinject.withstand(
        COMMAND, "hang ranks=1 at=all_reduce nth=6", env=OWN_STORE, **OPTIONS
    )
    run.expect(status="completed", symptom="collective_timeout", restarts=1)


def test_long_timeout_is_named_when_it_is_init_that_waits(faultinject):
    env = OWN_STORE | {"FLAWS": "long-timeout"}
    with pytest.raises(AssertionError, match=r"(?s)waited in init.*Set a timeout"):
        faultinject.withstand(COMMAND, "hang ranks=0 at=init", env=env, **OPTIONS)


def test_fault_can_be_kept_to_the_restart(faultinject):
    faults = ["kill ranks=0 optimizer_step=4", "kill ranks=0 optimizer_step=1 attempt=2"]
    run = faultinject.withstand(COMMAND, faults, env=OWN_STORE, rerun=True, **OPTIONS)
    run.expect(status="completed", restarts=2)
    assert run.faults[0].fired_at_s < run.faults[1].fired_at_s
