"""The dumps that real NCCL jobs wrote, against the culprits that their scenarios planted."""

import json
from pathlib import Path

import pytest

from hangsim.diagnosis.postmortem import diagnose

HARD = Path(__file__).parents[3] / "conformance" / "measured" / "hard" / "nccl"
# In each, a rank that was not at fault left no dump either.
CANNOT_TELL = {"killed-before-destroy", "two-agents-kill-on-node1"}


@pytest.mark.parametrize("dumps", sorted(HARD.glob("*/dumps")), ids=lambda path: path.parent.name)
def test_dumps_alone_name_the_culprit(dumps):
    culprits = json.loads((dumps.parent / "observed.json").read_text())["culprits"]
    assert diagnose(dumps).culprits == ([] if dumps.parent.name in CANNOT_TELL else culprits)
