"""The main programs of the processes that hangsim starts itself."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import sys
import time
from collections.abc import Iterator

from ..protocol.plan import PLAN_VARIABLE, Plan
from . import boot
from .hooks import functions
from .rank import Rank
from .system import interpreter, resolver, sockets

#: Long enough for a peer to notice that the connections have closed, before torchrun ends it.
_EXIT_S = 0.5


def main(entry: str, *arguments: str) -> None:
    if entry == "python":
        interpreter.program_of(list(arguments))()
        return
    if entry == "torchrun":
        with resolver.without_dns():
            _torchrun(json.loads(arguments[0]), list(arguments[1:]))
        return
    rank = Rank.current
    assert rank is not None, "the supervisor gives a rank its RANK and WORLD_SIZE"
    if entry == "play":
        from .player import play

        is_hasty = rank.plan.backend != "nccl" and "TORCHELASTIC_RUN_ID" in os.environ
        with resolver.without_dns(), _brief_exit(rank) if is_hasty else contextlib.nullcontext():
            play(rank)
    else:
        _call(rank)


@contextlib.contextmanager
def _brief_exit(rank: Rank) -> Iterator[None]:
    """Unloading torch can outlast a scaled timeout or pause, and the others would hear too late."""
    code = 0
    try:
        yield
    except SystemExit as leaving:
        code = int(leaving.code or 0)
    except Exception as error:
        code = 1
        sys.excepthook(type(error), error, error.__traceback__)
    rank.leave()
    if rank.plan.backend == "gloo":
        time.sleep(_EXIT_S)
        sockets.shut(None)  # gloo's connections close as torch unloads.
    time.sleep(_EXIT_S)
    os._exit(code)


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
            functions.intercept(rank.plan, target, namespace)
    result = function()
    if result is None:
        return
    import cloudpickle

    if rank.plan.fake_gpus and "torch" in sys.modules:
        from .cuda.patches import storages

        storages.save_as_hosts()  # The caller has no GPU to load a tensor on.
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
