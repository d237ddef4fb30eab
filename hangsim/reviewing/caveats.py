"""What a review can say of a scenario whose durations are not the real job's."""

from hangsim.scenarios import Scenario, format_duration, walk
from hangsim.scenarios.steps import Checkpoint, Spread, Work

NOT_REAL = "The durations are not the real job's."
_MOST_NAMED = 6


def caveat(scenario: Scenario) -> str:
    """For the summary."""
    if run := scenario.recorded:
        what = f"were recorded in a run of {run.ranks:,} ranks and {format_duration(run.took)}"
    else:
        what = "are guesses"
    if scenario.failures:
        return (
            f"The durations {what}. To learn what failures cost, and whether the timeouts suit the "
            "real job, set each step's takes to how long it really lasts."
        )
    return f"The durations {what}, so it is unknown whether the timeouts suit the real job."


def request(scenario: Scenario) -> str:
    """What the user has to supply before any timeout is shortened."""
    steps = [step for _, step in walk(scenario.program) if isinstance(step, Work | Checkpoint)]
    steps.sort(key=lambda step: (step.op != "checkpoint", -_typical_s(step)))
    names = list(dict.fromkeys(step.name for step in steps if step.name))
    shown = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    marks = ["recorded"] * bool(scenario.recorded) + ["guessed"] * scenario.guessed
    return (
        "No timeout is shortened until the scenario has the real durations of loading, saving and "
        f"evaluating. Set each step's takes{f' ({shown})' if names else ''}, add the steps that "
        f"are missing, and then remove {' and '.join(f'`{mark}`' for mark in marks)}."
    )


def _typical_s(step: Work | Checkpoint) -> float:
    return step.takes.median if isinstance(step.takes, Spread) else step.takes
