import functools
import os
import runpy
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")


@pytest.fixture
def run_job(faultinject):
    """Runs one of `jobs/` under torchrun, as a fork of a process that has torch loaded."""

    def main(path):
        sys.path.insert(0, os.path.dirname(path))
        sys.argv[:] = [path]
        runpy.run_path(path, run_name="__main__")

    def run(name, ranks=2, env=(), **options):
        return faultinject.run(
            functools.partial(main, str(JOBS / f"{name}.py")),
            ranks=ranks,
            launcher="torchrun",
            env=dict(env),
            **{"fake_gpus": ranks, "fast_forward": True, "deadline": "1h", **options},
        )

    return run
