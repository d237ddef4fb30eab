from hangsim.diagnosis import Wait, WaitGraph, explain, minority
from hangsim.scenarios import RankSet

R = RankSet.parse


def wait(ranks, on):
    return Wait(ranks=R(ranks), on=R(on) if on is not None else RankSet(), where="all_reduce")


def culprits(*waits, **sets):
    graph = WaitGraph(60, list(waits), **{name: R(ranks) for name, ranks in sets.items()})
    return list(graph.blame.ranks)


def test_blame_passes_through_victims_to_the_rank_that_waits_for_nobody():
    assert culprits(wait(0, 1), wait(1, 2), wait(2, 3), reporters=0) == [3]


def test_own_failure_comes_before_a_mismatch_and_that_before_waiting():
    assert culprits(wait(0, 1), reporters=0, mismatched=2, failed=3) == [3]
    assert culprits(wait(0, 1), reporters=0, mismatched=2) == [2]


def test_waits_that_the_first_error_does_not_lead_to_are_ignored():
    assert culprits(wait(0, 1), wait(2, 3), reporters=0) == [1]


def test_cycle_blames_its_members_and_not_those_behind_it():
    assert culprits(wait(0, 1), wait(1, 0), wait(2, 0), reporters=2) == [0, 1]


def test_without_an_error_waiting_for_a_working_rank_is_no_fault():
    assert culprits(wait(0, 1), working="0-1") == []
    assert culprits(wait(0, 1), working=0, stalled=1) == [1]


def test_stalled_rank_that_nobody_waits_for_is_still_the_culprit():
    assert culprits(stalled=2) == [2]


def test_minority_is_everyone_on_a_tie():
    assert list(minority({0: "a", 1: "b", 2: "a"})) == [1]
    assert list(minority({0: "a", 1: "b"})) == [0, 1]
    assert list(minority({0: "a", 1: "a"})) == []


def test_explanation_puts_several_culprits_in_the_plural():
    states = [(R("1-2"), "was in load")]
    graph = WaitGraph(60, [wait(0, "1-2")], reporters=R(0), working=R("1-2"), states=states)
    expected = "Rank 0 waited 1m for ranks 1-2 in all_reduce; ranks 1-2 were in load."
    assert explain(graph, "failed") == expected
