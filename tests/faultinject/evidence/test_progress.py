"""Steps lost, from logs of weights. In each, a letter is a step's new weights."""

import pytest

from hangsim.faultinject.evidence.process import Process
from hangsim.faultinject.evidence.progress import steps_lost
from hangsim.faultinject.protocol.record import UNREAD_WEIGHTS

MARKS = {"S": "saved", "L": "loaded"}


def process(path, story):
    """`La bSc` loads, finds the weights a, steps to b, saves and steps to c."""
    lines = []
    for part in story.split("; "):
        start, _, rest = part.partition(" ")
        lines += [MARKS[mark] for mark in start[:-1]]
        weights = start[-1]
        for mark in rest:
            lines += [MARKS[mark]] if mark in MARKS else [f"before 0 {weights}", f"after 0 {mark}"]
            weights = weights if mark in MARKS else mark
    text = "".join(f"{line}\n" for line in lines)
    path.with_suffix(".progress").write_text(text.replace("?", UNREAD_WEIGHTS))
    return Process(path)


@pytest.mark.parametrize(
    ("stories", "lost"),
    [
        (["a bcd"], 0),
        (["a"], None),
        (["a bcSde", "Lc def"], 2),
        (["a bcS", "Lc de"], 0),
        (["a bSc", "Lb cdSef", "Ld efg"], 3),
        (["a bcd", "a bcde"], 3),
        (["a bcd", "x yz"], 3),  # Unseeded, and with no checkpoint.
        (["a bcSd", "Lx yz"], None),  # Saved at a lower precision, say.
        (["a abc", "a abcd"], 3),  # The first step has a learning rate of 0.
        (["a aaSa", "La aa"], 1),
        (["a aaa", "a aa"], None),
        (["? ??S?", "L? ??"], None),
        (["a bcSd", "Lc"], 0),
        (["a bcSde", "a z; Lc def"], 2),  # A step makes the optimizer's state, before the load.
        (["a bcSde", "Lc def; Lc d"], 5),
    ],
)
def test_steps_lost(tmp_path, stories, lost):
    attempts = [{0: process(tmp_path / str(n), story)} for n, story in enumerate(stories)]

    assert steps_lost(attempts) == lost
