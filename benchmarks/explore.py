"""What a search costs, and what it finds in the example. Run: python benchmarks/explore.py [PART]

trial    one trial with a restart, against a cold `inject` of the same fault
sound    the whole search of the sound trainer (the default, with `trial`)
flaws    the whole search with each flaw, and each written test with and without it
"""

import contextlib
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hangsim
from hangsim.faultinject.exploring.trials.rehearsal import rehearse
from hangsim.faultinject.exploring.trials.runner import Setup, TrialRunner
from hangsim.faultinject.exploring.trials.terms import TrialTerms
from hangsim.faults import Kill

TRAINER = Path(__file__).resolve().parents[1] / "examples" / "trainer.py"
LAUNCH = ["torchrun", "--nproc-per-node=2", "--max-restarts=1", str(TRAINER), "--out"]
SAME = "{dir}/model.pt"
FAULT = Kill(ranks=0, optimizer_step=4)


def timed(work, repeats):
    times = []
    for _ in range(repeats):
        began = time.monotonic()
        work().expect(status="completed", restarts=1)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def trial():
    terms = TrialTerms.of([*LAUNCH, "{dir}"], SAME, fake_gpus=2)
    with contextlib.closing(TrialRunner(terms)) as runner:
        dry = rehearse(runner, Setup())
        warm_s = timed(lambda: runner.run([FAULT], dry.setup, lambda: dry.healthy).run, 9)

    def cold():
        with tempfile.TemporaryDirectory() as out:
            options = {"fake_gpus": 2, "fast_forward": True, "env": dry.setup.env}
            return hangsim.inject([*LAUNCH, out], faults=[FAULT], **options)

    cold_s = timed(cold, 3)
    print(f"A trial with a restart: {warm_s:.2f} s; cold: {cold_s:.1f} s; {cold_s / warm_s:.1f}x")


def search(flaw, tests):
    options = ["--fake-gpus=2", "--same", SAME, "--json", "-o", tests]
    done = subprocess.run(
        [sys.executable, "-m", "hangsim", "explore", *options, "--", *LAUNCH, "{dir}"],
        env=os.environ | {"FLAWS": flaw},
        capture_output=True,
        text=True,
    )
    if done.returncode > 1:
        sys.exit(done.stderr)
    found = hangsim.Exploration.from_json(done.stdout)
    own = ", ".join(f"{each.kind} at {each.where}" for each in found.own) or "no finding of its own"
    stock = len(found.findings) - len(found.own)
    print(
        f"{flaw or 'sound'}: {found.trials} trials ({found.untried} untried) in "
        f"{found.real_s:.0f} s; {own}; {stock} stock",
        flush=True,
    )


def sound():
    with tempfile.TemporaryDirectory() as folder:
        search("", Path(folder, "test_found.py"))


def flaws():
    for flaw in runpy.run_path(str(TRAINER))["KNOWN_FLAWS"]:
        with tempfile.TemporaryDirectory() as folder:
            search(flaw, tests := Path(folder, "test_found.py"))
            for label, value in (("with it", flaw), ("without", "")):
                done = subprocess.run(
                    [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
                    env=os.environ | {"FLAWS": value},
                    capture_output=True,
                    text=True,
                )
                print(f"    its tests, {label}: {done.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["trial", "sound"]:
        {"trial": trial, "sound": sound, "flaws": flaws}[part]()
