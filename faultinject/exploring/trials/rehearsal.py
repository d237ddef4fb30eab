"""Runs the job healthy: once afresh, and again in the cheapest way that gives the same."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hangsim.diagnosis.run import NOTHING_SEEN
from hangsim.scenarios import ScenarioError, format_duration
from hangsim.scenarios.pytorch.restarts import OWN_STORE

from ... import host
from ...injection import PRELOAD
from ...keeper.forks import python_arguments
from .runner import Setup, TrialRunner
from .scheduler import OUT_OF_PATIENCE
from .terms import DIR
from .trial import TrialRun

#: A trial may take this many healthy runs by the wall clock, and at least so many seconds.
_RUNS_IN_A_TRIAL, _LEAST_LIMIT_S = 8, 90.0
_LINES_SHOWN = 15
_MOST_NAMED = 3
_NO_FORK = "the command is not a program of hangsim's own Python environment"
#: A rendezvous of the job's own choosing, on any port but 0.
_OWN_PORT = re.compile(r"--rdzv[-_](?:endpoint[= ](?!\S*:0\b)|backend[= ](?!.*:0\b))")


@dataclass(frozen=True)
class DryRuns:
    """What the healthy runs have shown."""

    first: TrialRun
    healthy: TrialRun
    #: For the trials. Its `env` spares the job stock torchrun's trouble with restarts.
    setup: Setup
    #: Why two trials at once would disturb each other, if they would.
    crowding: str | None
    #: A run changes files outside `{dir}` that the next one reads.
    carries_state: bool
    notes: list[str]


def rehearse(runner: TrialRunner, setup: Setup) -> DryRuns:
    """Raises ScenarioError if the job is not healthy, or does not repeat itself."""
    began = time.time()
    first = healthy_run(runner, setup)
    left = _changed_since(began, first, runner.workspace.root)
    limit_s = max(_LEAST_LIMIT_S, _RUNS_IN_A_TRIAL * (first.run.real_s or 0))
    setup, second = _cheapest(runner, first, dataclasses.replace(setup, real_limit_s=limit_s), left)
    notes = []
    if not setup.preload:
        why = "as a fork, the job ran otherwise" if _can_fork(runner) else _NO_FORK
        notes.append(f"Every trial started afresh, which is slow: {why}.")
    read = _read_again(left, second)
    now = _changed_since(began, first, runner.workspace.root)
    is_changed = any(now.get(path) != left[path] for path in read)
    carries_state = is_changed or bool(read and not _is_alike(first, second))
    if read:
        notes.append(
            f"Warning: a healthy run wrote {', '.join(read[:_MOST_NAMED])} outside {DIR}, and the "
            f"next run read it. So trials do not start alike. Have the job write under {DIR}."
            + " No fault was put in its saves, to leave those files whole."
            * carries_state
        )
    if moved := _moved_in(second):
        notes.append(
            f"Warning: the job writes {moved} in the temporary folder, and then moves it. Here "
            "that is a rename, which is safe. Between two file systems, such as a node's /tmp and "
            "shared storage, it is a copy, and a kill leaves half a file. On your cluster, set "
            "TMPDIR to a folder beside the checkpoints."
        )
    crowding = _crowding(runner, setup, first, second)
    if carries_state:
        crowding = f"they would share files outside {DIR}"
    setup = dataclasses.replace(setup, logs=None)
    return DryRuns(first, second, _cured(runner, setup, second), crowding, carries_state, notes)


def healthy_run(runner: TrialRunner, setup: Setup, when: str = "") -> TrialRun:
    trial, terms = runner.run_healthy(setup), runner.terms
    subject = f"With no fault{when}, the job"
    if trial.stopped == "real deadline":
        raise ScenarioError(
            f"{subject} was still running after {format_duration(setup.real_limit_s or 0)}. It is "
            "to run many times, so give it a tiny model and a few steps."
        )
    if trial.stopped == OUT_OF_PATIENCE:
        raise ScenarioError(
            f"{subject} made no progress for {format_duration(terms.patience_s)}. If it should "
            f"take that long, raise the patience. {trial.run.explanation}"
        )
    if trial.exit_code != 0 or trial.run.restarts or trial.run.status != "completed":
        ending = "needed a restart" if trial.exit_code == 0 and trial.run.restarts else "fails"
        errors = [f"Rank {it.rank}, in {it.where}: {it.message}" for it in trial.run.errors[:1]]
        said = errors or trial.last_words.splitlines()[-_LINES_SHOWN:]
        raise ScenarioError("\n".join([f"{subject} {ending}. Fix that first.", *said]))
    if not any(trace.visits for trace in trial.traces):
        raise ScenarioError(f"There is nothing to explore: {NOTHING_SEEN}.")
    if path := runner.missing(trial):
        left = ", ".join(sorted(os.listdir(trial.folder))[:10]) or "nothing"
        raise ScenarioError(f"{subject} does not write {path}. In {DIR} it leaves {left}.")
    if failure := runner.failed_check(trial, setup):
        raise ScenarioError(f"{subject} completes, but {failure}.")
    return trial


def _cheapest(
    runner: TrialRunner, first: TrialRun, setup: Setup, left: dict[str, int]
) -> tuple[Setup, TrialRun]:
    """A fork differs if a module reads the rank as it is imported. That shows only by trying."""
    modules = (name for trace in first.traces for name in trace.modules)
    preloads = [tuple(dict.fromkeys([*PRELOAD, *modules])), PRELOAD] if _can_fork(runner) else []
    for preload in dict.fromkeys(preloads):
        with contextlib.suppress(ScenarioError):
            warm, second = _isolated(runner, dataclasses.replace(setup, preload=preload))
            is_alike = _is_alike(first, second) or _read_again(left, second)
            if is_alike and not runner.mismatch(first, second):
                return warm, second
    files = f" (the first left {next(iter(left))}, outside {DIR})" if left else ""
    setup, second = _isolated(runner, setup, f", on a second run{files}")
    if mismatch := runner.mismatch(first, second):
        raise ScenarioError(
            f"Two healthy runs end differently: {mismatch}. Seed the job, or name a file without "
            "times in it. If the result cannot be the same, use a check in its place."
        )
    return setup, second


def _isolated(runner: TrialRunner, setup: Setup, when: str = "") -> tuple[Setup, TrialRun]:
    """A healthy run: in a network of its own, unless the job needs the host's."""
    if host.private_network():
        with contextlib.suppress(ScenarioError):
            isolated = dataclasses.replace(setup, is_isolated=True)
            return isolated, healthy_run(runner, isolated)
    return setup, healthy_run(runner, setup, when)


def _cured(runner: TrialRunner, setup: Setup, healthy: TrialRun) -> Setup:
    """Stock torchrun fails most restarts, which would hide what the job's own code does then."""
    variables = healthy.traces[0].process.member.variables
    restarts = variables.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not (restarts and variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        return setup
    is_static = variables.get("TORCHELASTIC_RUN_ID", "none") == "none"
    cure = {OWN_STORE: "1"} | ({"PET_STANDALONE": "1"} if is_static else {})
    cured = dataclasses.replace(setup, env=cure)
    try:
        healthy_run(runner, cured)
    except ScenarioError:
        return setup  # It uses the agent's store itself.
    return cured


def _can_fork(runner: TrialRunner) -> bool:
    return python_arguments(runner.program, os.getcwd()) is not None


def _is_alike(first: TrialRun, second: TrialRun) -> bool:
    """By their sites, and not by their counts, which a thread or a timer may change."""
    one, other = (
        {(trace.process.rank, visit.site) for trace in run.traces for visit in trace.visits}
        for run in (first, second)
    )
    # A file that is written only where there is none, such as a cache, says nothing of a fork.
    return first.steps == second.steps and all(site.at == "file" for _, site in one ^ other)


def _written_outside(trial: TrialRun, root: Path) -> Iterator[str]:
    paths = dict.fromkeys(path for trace in trial.traces for _, path in trace.written)
    return (path for path in paths if not Path(path).is_relative_to(root))


def _moved_in(trial: TrialRun) -> str | None:
    """The last file that came into `{dir}` from the trial's TMPDIR."""
    moved = [
        f"{DIR}/{Path(target).relative_to(trial.folder)}"
        for trace in trial.traces
        for source, target in trace.moves
        if Path(source).is_relative_to(trial.folder.with_name("tmp"))
        and Path(target).is_relative_to(trial.folder)
    ]
    return moved[-1] if moved else None


def _changed_since(began: float, trial: TrialRun, root: Path) -> dict[str, int]:
    """The files that a run has left outside the workspace, and when each was last changed."""
    found = {}
    for written in map(Path, _written_outside(trial, root)):
        for path in written.rglob("*") if written.is_dir() else [written]:
            with contextlib.suppress(OSError):
                if (status := path.stat()).st_ctime >= began - 1:
                    found[str(path)] = status.st_ctime_ns
    return found


def _read_again(left: dict[str, int], second: TrialRun) -> list[str]:
    """Those of the first run's files that the second read before it had written them itself."""
    written = sorted((each for trace in second.traces for each in trace.written), reverse=True)
    rewritten = {path: time for time, path in written}
    reads = (read for trace in second.traces for read in trace.reads if read.path in left)
    return list(
        dict.fromkeys(it.path for it in reads if it.time <= rewritten.get(it.path, it.time))
    )


def _crowding(runner: TrialRunner, setup: Setup, first: TrialRun, second: TrialRun) -> str | None:
    ports = [{trace.store_port for trace in run.traces} for run in (first, second)]
    has_fixed_port = ports[0] == ports[1] or _OWN_PORT.search(" ".join(runner.terms.command))
    if has_fixed_port and not setup.is_isolated:
        return "they would share a port, and cannot have a network each here"
    outside = next(_written_outside(second, runner.workspace.root), None)
    return outside and f"they would all write {outside}, which is outside {DIR}"
