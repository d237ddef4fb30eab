import pytest

import hangsim


@pytest.mark.parametrize(
    ("steps", "faults", "is_said"),
    [
        ([{"op": "barrier", "ranks": 2}], [], True),
        ([{"op": "barrier"}], [{"fault": "hang", "ranks": "0-1,3", "at": "barrier"}], False),
        ([{"op": "work", "takes": "1h", "ranks": "0-1,3"}, {"op": "barrier"}], [], False),
    ],
    ids=["one more call", "the others hang", "the others are slow"],
)
def test_rank_that_alone_makes_a_call_is_pointed_out(steps, faults, is_said):
    program = [{"op": "init"}, {"op": "all_reduce"}, *steps]
    scenario = {"cluster": {"ranks_per_node": 4}, "program": program, "faults": faults}
    run = hangsim.simulate(hangsim.load(scenario))
    assert run.symptom == "collective_timeout"
    assert ("`if rank == 2`" in run.explanation) == is_said
