"""A process, as read from its record."""

import json

from hangsim.faultinject.evidence.process import Process
from hangsim.faultinject.protocol.record import NO_PEER, CallRing, JournalWriter


def test_call_that_is_read_before_its_group_is_known_gets_the_group_later(tmp_path):
    journal = JournalWriter(tmp_path / "rank.jsonl")
    CallRing(tmp_path / "rank.calls", journal).begin("barrier", "", 0, 1, NO_PEER, 0)
    process = Process(tmp_path / "rank")
    for line in (tmp_path / "rank.jsonl").read_text().splitlines():
        process.take(**json.loads(line))

    process.read_calls()
    process.take("group", 0.0, number=0, key="1 0", name=None, members=[0, 1])
    process.read_calls()

    assert process.calls[1].group.members == [0, 1]
