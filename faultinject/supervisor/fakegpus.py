"""What a job with fake GPUs needs of its supervisor."""

import json

from hangsim.scenarios import ScenarioError
from hangsim.scenarios.errors import quoted

from ..errors import UnfakeableError
from ..evidence.stacks import CodeFolders, frames, users_frame
from ..protocol.plan import FAKE_GPUS_VARIABLE, BackendName, Plan
from .job import MOST_RANKS


def check(count: object, backend: BackendName | None) -> None:
    if type(count) is not int or not 1 <= count <= MOST_RANKS:
        raise ScenarioError(f"fake_gpus: {quoted(count)} is not a number from 1 to {MOST_RANKS}.")
    if backend not in (None, "nccl-emulated"):
        raise ScenarioError(
            f"fake_gpus: fake GPUs come with emulated NCCL, not with the backend {backend}. "
            "Leave the backend out."
        )


def variables(count: int | None) -> dict[str, str]:
    """A launcher may narrow these down for each rank, as it would real ones."""
    if not count:
        return {}
    visible = ",".join(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": visible, FAKE_GPUS_VARIABLE: str(count)}


def notes(count: int | None) -> list[str]:
    if not count:
        return []
    return [f"The GPUs were fake: each node seemed to have {count}, and the CPU did their work."]


def raise_refusal(plan: Plan) -> None:
    """A job that stopped at something which cannot be faked has shown nothing about itself."""
    if not plan.refusal.exists():
        return
    said = json.loads(plan.refusal.read_text())
    frame = users_frame(frames(said["stack"]), CodeFolders(said["stdlib"], said["package"]))
    where = f", called at {frame.place} in {frame.function}" if frame else ""
    raise UnfakeableError(
        f"Fake GPUs cannot run {said['call']}{where}. Switch it off with an option of the job's, "
        "or run the job on a GPU with the backend nccl."
    )
