"""The lines to paste that give a timeout another value, move a checkpoint or mend a restart."""

from hangsim.scenarios import Scenario, Settings, Timeout, walk
from hangsim.scenarios.pytorch.frameworks import FRAMEWORKS
from hangsim.scenarios.pytorch.restarts import OWN_STORE
from hangsim.scenarios.pytorch.versions import facts

RESTART_LINES = {
    "stack.rendezvous": "$ torchrun --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:29400 ...",
    f"stack.env.{OWN_STORE}": f"$ export {OWN_STORE}=1",
    "stack.keys_per_attempt": "dist.init_process_group(...)  # with no PrefixStore of your own",
}


def timeout_line(scenario: Scenario, timeout: Timeout, value_s: float) -> str:
    argument, whole = f"timeout={as_timedelta(value_s)}", round(value_s)
    if line := _frameworks_line(scenario, timeout):
        return line.format(timedelta=as_timedelta(value_s), seconds=whole, minutes=-(-whole // 60))
    if timeout.is_changed:
        group = "" if timeout.name == "process_group" else f", {timeout.name}"
        return f"{_set_timeout(scenario)}({as_timedelta(value_s)}{group})"
    if timeout in _of_new_groups(scenario):
        return f"{timeout.name} = dist.new_group(ranks, {argument})"
    if timeout in scenario.monitor_timeouts:
        return f"# Give {timeout.name} a timeout of {whole} seconds."
    backend = "" if scenario.stack.backend == "undefined" else f'"{scenario.stack.backend}", '
    rendezvous = "timeout" if scenario.stack.rendezvous == "static" else "join_timeout"
    return {
        "process_group": f"dist.init_process_group({backend}{argument})",
        "store": f"store = dist.TCPStore(..., {argument})",
        "monitored_barrier": f"dist.monitored_barrier({argument})",
        "heartbeat": f"$ export TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC={whole}",
        "nonblocking": f"$ export TORCH_NCCL_NONBLOCKING_TIMEOUT={whole}",
        "rendezvous": f"$ torchrun --rdzv-conf {rendezvous}={whole} ...",
        "exit_barrier": f"LocalElasticAgent(..., exit_barrier_timeout={whole})  # no flag",
        "job": f"$ sbatch --time={-(-whole // 60)} ...",
    }[timeout.name]


def interval_line(scenario: Scenario, steps: int, now: int) -> str:
    rules = FRAMEWORKS.get(scenario.stack.framework or "")
    line = (rules and rules.interval_line) or "if step % {steps} == 0: save_checkpoint()"
    return f"{line.format(steps=steps)}  # now every {now:,}"


def background_lines(scenario: Scenario) -> list[str]:
    framework = scenario.stack.framework
    if framework and (own := FRAMEWORKS[framework].background_lines):
        return list(own)
    return [
        *[f"# {framework} has no setting for this. In place of its own save:"] * bool(framework),
        "saving = torch.distributed.checkpoint.async_save(state, checkpoint_id=path)",
        "saving.result()  # before the next one, and before the script ends",
    ]


def _frameworks_line(scenario: Scenario, timeout: Timeout) -> str | None:
    """Where the framework makes the call, the user can only tell it what to pass."""
    if scenario.stack.framework is None:
        return None
    rules = FRAMEWORKS[scenario.stack.framework]
    if timeout.is_changed:
        return rules.later_timeout_line
    is_shared = rules.shares_timeout and timeout in _of_new_groups(scenario)
    return rules.timeout_line if is_shared or timeout.name == "process_group" else None


def _of_new_groups(scenario: Scenario) -> list[Timeout | None]:
    settings = Settings(scenario.stack, scenario.timeouts)
    steps = (step for _, step in walk(scenario.program) if step.op == "new_group")
    return [settings.timeout_set_by(step) for step in steps]


def _set_timeout(scenario: Scenario) -> str:
    return f"dist.{facts(scenario.stack.torch).set_timeout_function}"


def as_timedelta(value_s: float) -> str:
    for unit, length_s in (("hours", 3600), ("minutes", 60)):
        if value_s % length_s == 0:
            return f"timedelta({unit}={value_s / length_s:.0f})"
    return f"timedelta(seconds={value_s:g})"
