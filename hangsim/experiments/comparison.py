"""Plays one scenario on both engines, and says whether they agree."""

import os
from typing import Literal

from pydantic import BaseModel, ConfigDict, SerializeAsAny

from hangsim.diagnosis import Run, first_error_row
from hangsim.faultinject.playing import as_played, backend_for, run
from hangsim.scenarios import Expectation, Scenario
from hangsim.scenarios.faults import KernelHang, WatchdogStall
from hangsim.scenarios.files.loader import Source, load


class Comparison(BaseModel):
    """How one scenario ended in the simulator, and on real processes."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    scenario: str
    agree: bool
    """Whether status, symptom and culprits are the same, among the ranks that really ran."""
    simulated: Run
    """On the stack that really ran."""
    real: SerializeAsAny[Run]
    notes: list[str]

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)


def crosscheck(
    scenario: Source,
    *,
    backend: str | None = None,
    time_scale: float | None = None,
    ranks: int | None = None,
    logs: str | os.PathLike[str] | None = None,
    fast_forward: bool = False,
) -> Comparison:
    """Plays a scenario on real processes, simulates it on the same stack, and compares the two.

    The keywords are those of `hangsim.run`.
    """
    from hangsim.simulator import simulate

    scenario = scenario if isinstance(scenario, Scenario) else load(scenario)
    chosen = backend_for(scenario, backend)
    real = run(
        scenario,
        backend=chosen,
        time_scale=time_scale,
        ranks=ranks,
        logs=logs,
        fast_forward=fast_forward,
    )
    played = as_played(scenario, chosen)
    if real.ended_by == "horizon" and played.horizon is None:
        played = played.model_copy(update={"horizon": real.ended_at_s})
    simulated = simulate(played, spans=True)
    notes = []
    if played.stack.transport != scenario.stack.transport:
        notes = _on_the_other_backend(simulate(scenario), scenario, real)
    elif chosen != "gloo":
        notes = _on_gloo(scenario, simulated)
    agree = real.agrees_with(simulated)
    if not agree and real.symptom == simulated.symptom == "shm_exhausted":
        agree = real.status == simulated.status
        notes.append("Culprits are not compared: which ranks find /dev/shm full is a race.")
    return Comparison(
        scenario=scenario.name,
        agree=agree,
        simulated=simulated,
        real=real,
        notes=notes,
    )


def own_expectation(scenario: Scenario, real: Run) -> tuple[Expectation | None, list[str]]:
    """The scenario's `expect` as far as it applies to a real Run, and a note where it does not."""
    expected, backend = scenario.expect, scenario.stack.transport
    if expected is None:
        return None, []
    if real.mode.removesuffix("-emulated") != backend:
        return None, [f"The scenario's own expect is not checked, because it is for {backend}."]
    if expected.culprits:
        return expected.model_copy(update={"culprits": expected.culprits & real.world}), []
    return expected, []


def _on_the_other_backend(own: Run, scenario: Scenario, real: Run) -> list[str]:
    backend = scenario.stack.transport
    if own.status == real.status and own.symptom == real.symptom:
        return []
    if not (own.status == real.status and own.symptom and real.symptom):
        outcome = f"{own.status}, with {own.symptom or 'no error'}"
        return [f"{real.mode} ends this job differently: on {backend} it is {outcome}."]
    note = (
        f"{real.mode} words this failure differently: what it calls {real.symptom} is "
        f"{own.symptom} on {backend}"
    )
    row = first_error_row(own)
    return [f"{note}, which says: {row.message}" if row and row.message else f"{note}."]


def _on_gloo(scenario: Scenario, own: Run) -> list[str]:
    """A warning for those who would test this failure on gloo."""
    from hangsim.simulator import simulate

    if own.symptom is None or any(
        isinstance(f, KernelHang | WatchdogStall) for f in scenario.faults
    ):
        return []
    other = simulate(as_played(scenario, "gloo"))
    if other.symptom in (None, own.symptom) or own.agrees_with(other):
        return []
    return [f"gloo words this failure differently, as {other.symptom}: try --backend gloo."]
