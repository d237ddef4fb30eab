"""The agent starts in a job's own Python."""

import sys

import hangsim

PROGRAM = """
import sys
assert "_hangsim.agent.boot" in sys.modules
loaded = {name.partition(".")[0] for name in sys.modules}
assert not loaded & {"hangsim", "torch", "numpy", "pydantic", "psutil"}, loaded
"""


def test_agent_needs_no_hangsim_and_imports_nothing_heavy():
    run = hangsim.inject([sys.executable, "-c", PROGRAM], ranks=1, backend="nccl-emulated")

    assert [row.fate for row in run.ranks] == ["completed"], run.message
