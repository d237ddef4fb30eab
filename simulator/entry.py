"""`simulate`, the simulator's public face."""

import os
from collections.abc import Callable

from hangsim.diagnosis import Run
from hangsim.diagnosis.lanes import lanes
from hangsim.scenarios import Scenario, load
from hangsim.scenarios.files.loader import Source

from .program.watcher import Watcher
from .simulation import play
from .studies.spans import follow

_MOST_FOLLOWED = 64


def simulate(
    scenario: Source,
    *,
    logs: str | os.PathLike[str] | None = None,
    spans: bool = False,
    shortcuts: bool = True,
    progress: Callable[[float], None] | None = None,
) -> Run:
    """Plays a scenario (or what `load` takes) in virtual time.

    `logs` names a folder for each rank's standard error. `spans` fills `Run.spans`: for every rank
    of a small job, else for one of each kind. Without `shortcuts`, ranks run one at a time and no
    iteration of a loop is skipped: the same Run, far more slowly. `progress` hears how far it
    has got, from 0 to 1: through the loops, or through the restarts.
    """
    scenario = scenario if isinstance(scenario, Scenario) else load(scenario)
    watcher = Watcher()
    watcher.progress = progress
    run = play(scenario, watcher, logs=logs, shortcuts=shortcuts)
    if not spans:
        return run
    # Which ranks are worth following is only known once the job has been played.
    is_small = scenario.world_size <= _MOST_FOLLOWED
    followed = scenario.world if is_small else (lane.ranks.first for lane in lanes(run))
    return run.model_copy(update={"spans": follow(scenario, followed)})
