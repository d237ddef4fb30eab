from hangsim.diagnosis import Vote


def test_all_but_the_commonest_call_are_the_minority():
    vote = Vote({"barrier": 1, "all_reduce": 1_000_000, "broadcast": 2})
    assert (vote.commonest, vote.minority) == ("all_reduce", ["broadcast", "barrier"])
    assert (vote.rival_of("barrier"), vote.rival_of("all_reduce")) == ("all_reduce", "broadcast")


def test_tie_for_first_place_blames_every_call():
    assert Vote({"a": 2, "b": 2, "c": 1}).minority == ["a", "b", "c"]


def test_majority_stands_only_if_the_unheard_cannot_overturn_it():
    assert Vote({"a": 4, "b": 1}).stands_without(2)
    assert not Vote({"a": 4, "b": 1}).stands_without(3)
