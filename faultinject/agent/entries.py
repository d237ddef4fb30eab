"""The main programs of the processes that hangsim starts itself."""

from __future__ import annotations

import json
import os
import pickle
import sys

from ..protocol.plan import PLAN_VARIABLE, Plan
from . import boot
from .hooks import functions
from .rank import Rank
from .system import resolver


def main(entry: str, *arguments: str) -> None:
    if entry == "torchrun":
        with resolver.without_dns():
            _torchrun(json.loads(arguments[0]), list(arguments[1:]))
        return
    rank = Rank.current
    assert rank is not None, "the supervisor gives a rank its RANK and WORLD_SIZE"
    if entry == "play":
        from .player import play

        with resolver.without_dns():
            play(rank)
    else:
        _call(rank)


def _call(rank: Rank) -> None:
    """Runs the function that a test gave, and keeps what it returns."""
    with rank.plan.path("function.pickle").open("rb") as file:
        sys.path[:] = pickle.load(file)
        function = pickle.load(file)
    # A module that travelled with the function is never imported, so no import hook sees it.
    namespace = getattr(getattr(function, "func", function), "__globals__", {})
    for target in functions.targets(rank.plan):
        module = str(namespace.get("__name__"))
        if target.partition(":")[0] in (module, module.rpartition(".")[2]):
            functions.intercept(target, namespace)
    result = function()
    if result is None:
        return
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(result)
    except Exception as error:
        rank.journal.note(
            f"Rank {rank.identity.number}'s return value cannot be pickled, so it is None: {error}"
        )
    else:
        rank.plan.path("results", f"{rank.identity.first_number}.pickle").write_bytes(pickled)


def _torchrun(ranks: list[int], arguments: list[str]) -> None:
    """The real torchrun of the node that has these ranks."""
    from torch.distributed import run

    plan = Plan.load(os.environ[PLAN_VARIABLE])
    cued = [strike for strike in plan.strikes if strike.at == "rendezvous"]
    if not (plan.scripted and cued):
        run.main(arguments)
        return
    # Its ranks may never be started, so this process takes their faults and keeps their record.
    struck = [each for strike in cued for each in strike.ranks or ranks if each in ranks]
    stand_in = boot.enlist([*struck, *ranks][0], len(plan.nodes))
    assert stand_in is not None
    stand_in.journal.write("stand_in", ranks=ranks)
    stand_in.calls.label = "rendezvous"
    plan.clock_origin()
    stand_in.schedule.reach("rendezvous")
    everyone = stand_in.groups.introduce("rendezvous", list(range(len(plan.nodes))))
    with stand_in.calls.span("init", group=everyone), stand_in.calls.unrecorded():
        run.main(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
