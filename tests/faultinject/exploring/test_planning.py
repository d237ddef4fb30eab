import ast
import shlex
from pathlib import Path

import pytest

from hangsim.faultinject.evidence.stacks import Frame
from hangsim.faultinject.exploring import ordering, writing
from hangsim.faultinject.exploring.places import JobPlace
from hangsim.faultinject.exploring.result import Exploration, Weakness
from hangsim.faultinject.exploring.trials.terms import TrialTerms
from hangsim.faultinject.exploring.trials.visits import Site, Visit
from hangsim.faults import Kill

OPS = ("init", "broadcast", "all_reduce", "checkpoint", "destroy")


def ideas(faults=None):
    places = [
        JobPlace(
            Visit(Site(op, op, (Frame("train.py", line, "main"),), None), nth, 0, 0.0, True),
            rank,
            phase,
            is_collective=op in ("broadcast", "all_reduce"),
        )
        for line, op in enumerate(OPS)
        for rank in (0, 1)
        for nth, phase in ((1, "first"), (5, "later"), (9, "last"))
    ]
    return list(ordering.ideas_for(places, ordering.fault_kinds(faults, True), reruns=False))


def test_fault_goes_only_where_it_fits():
    assert {each.place.site.op for each in ideas("disk_full")} == {"checkpoint"}
    assert {each.place.site.op for each in ideas("kernel_hang")} == {"broadcast", "all_reduce"}
    assert {each.place.site.op for each in ideas("nan")} == set(OPS) - {"init", "destroy"}


@pytest.mark.parametrize("seed", range(5))
def test_short_budget_covers_every_site_with_every_fault(seed):
    pairs = [
        (each.place.site, each.fault.fault) for each in ordering.most_different_first(ideas(), seed)
    ]
    assert len(pairs) == 6 * len(set(pairs))
    assert set(pairs[: len(pairs) // 4]) == set(pairs)


@pytest.mark.parametrize("seed", range(5))
def test_save_is_first_struck_with_an_older_checkpoint_behind_it(seed):
    saves = ordering.most_different_first(ideas("torn_write"), seed)
    assert saves[0].place.phase != "first"


def test_seed_decides_the_order():
    one, again, other = (ordering.most_different_first(ideas(), seed) for seed in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1, 2)], ids=["matrix", "array"])
def test_shards_hold_each_trial_once(numbers):
    shares = (range(10)[ordering.parse_shard(f"{at}/3")] for at in numbers)
    assert sorted(each for share in shares for each in share) == list(range(10))


def test_users_text_stays_text_in_a_test_and_a_command():
    awkward = 'a "b\' $(c) \\\n"""\r\x00 import os é \udcff'
    terms = TrialTerms.of(["python", awkward, "{dir}"], check="test -d '{dir}'")
    said = {"where": f"{awkward} in {awkward}", "explanation": awkward, "advice": awkward}
    rest = {"trials": 1, "command": "", "confirmed": True, "env": {}}
    finding = Weakness.model_construct(
        kind="silent_hang", stock=False, fault="kill", **said, **rest
    )
    exploration = Exploration.model_construct(findings=[finding, finding])

    module = ast.parse(writing.tests_for(exploration, terms, Path("test_it.py")).encode())

    command = next(each.value for each in module.body if isinstance(each, ast.Assign))
    assert ast.literal_eval(command) == ["python", awkward, "{dir}"]
    tests = [each for each in module.body if getattr(each, "name", "").startswith("test_")]
    assert [len(each.body) for each in tests] == [2, 2]
    assert tests[0].name != tests[1].name
    assert shlex.split(writing.inject_command(terms, [Kill()], {}))[-3:] == list(terms.command)
