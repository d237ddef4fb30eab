"""The timeouts and modes in force: the scenario's, else a variable's, else the release's."""

from .pytorch.launchers import launcher_rules
from .pytorch.nccl import nccl_rules
from .pytorch.timeouts import SET_TIMEOUT, Timeout
from .pytorch.variables import Variables
from .pytorch.versions import facts
from .scenario import Stack, Timeouts
from .steps import MonitoredBarrier, NewGroup, SetTimeout, Step

_READ_BY_SOME_STACK = (
    "NCCL_RUNTIME_CONNECT",
    "SLURM_KILL_BAD_EXIT",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
    "TORCH_DIST_INIT_BARRIER",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
)


class Settings:
    """Resolves a stack's settings as that torch release would. Raises Mistake on a bad variable."""

    def __init__(self, stack: Stack, timeouts: Timeouts) -> None:
        self.stack = stack
        self.facts = known = facts(stack.torch)
        self._timeouts = timeouts
        self._variables = variables = Variables(stack.env)

        self.process_group = self._given("process_group") or self._default("process_group")
        self.store = self._given("store") or Timeout(
            "store",
            self.process_group.value_s,
            f"init gives the store the default group's timeout: {self.process_group.source}",
        )
        self.rendezvous = self._given("rendezvous") or Timeout(
            "rendezvous",
            900.0 if stack.rendezvous == "static" else 600.0,
            f"torchrun's default for the {stack.rendezvous} rendezvous",
        )
        self.exit_barrier = self._given("exit_barrier") or Timeout(
            "exit_barrier", 300.0, "torchrun's default"
        )
        self.job = self._given("job")

        self.launcher = launcher_rules(stack.launcher, variables)
        self.nccl = nccl_rules(
            stack.torch,
            variables,
            heartbeat=self._given("heartbeat"),
            under_torchrun=self.launcher.has_agents,
        )
        self.watchdog = self.nccl.watchdog
        self.init_barrier = known.init_barrier or variables.flag("TORCH_DIST_INIT_BARRIER", False)
        self.debug_detail = variables.text("TORCH_DISTRIBUTED_DEBUG").upper() == "DETAIL"
        self.agent_hosts_store = self.launcher.has_agents and (
            stack.rendezvous == "static"
            or (
                known.agent_hosts_c10d_store
                and not variables.flag("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", False)
            )
        )

    def group_timeout(self, group: str, given_s: float | None) -> Timeout:
        """The timeout of a group that `new_group` makes."""
        if given_s is not None:
            return Timeout(group, given_s, "its new_group step")
        default = self._default(group)
        source = f"{default.source}; new_group does not inherit the default group's"
        return Timeout(group, default.value_s, source)

    def changed_timeout(self, group: str | None, given_s: float) -> Timeout:
        """A group's timeout after a set_timeout step."""
        return Timeout(group or "process_group", given_s, SET_TIMEOUT)

    def monitored_barrier(self, given_s: float | None) -> Timeout:
        """How long a monitored_barrier's first member waits for the rest."""
        if given_s is not None:
            return Timeout("monitored_barrier", given_s, "its step")
        source = "gloo's default; monitored_barrier does not inherit its group's"
        return Timeout("monitored_barrier", self.facts.gloo_timeout_s, source)

    def timeout_set_by(self, step: Step) -> Timeout | None:
        if isinstance(step, NewGroup):
            return self.group_timeout(step.group, step.timeout)
        if isinstance(step, SetTimeout):
            return self.changed_timeout(step.group, step.timeout)
        return self.monitored_barrier(step.timeout) if isinstance(step, MonitoredBarrier) else None

    @property
    def unused_variables(self) -> list[str]:
        """Those in `stack.env` that this release ignores, or that the model does not know."""
        return self._variables.unused

    def why_unused(self, name: str) -> str:
        torch, prefix = self.stack.torch, self.facts.variable_prefix
        if name == "NCCL_ASYNC_ERROR_HANDLING":
            return f"{name} has no effect: {self.watchdog.mode_source}, which comes first."
        renamed = prefix + name.removeprefix("TORCH_").removeprefix("NCCL_")
        read = self._variables.consulted | {f"{prefix}ASYNC_ERROR_HANDLING"}
        if renamed != name and renamed in read:
            return f"{name} has no effect: torch {torch} reads {renamed}."
        if name in _READ_BY_SOME_STACK:
            return f"{name} has no effect on torch {torch} as this job sets it up."
        return f"{name} is not a variable that the model knows, so it has no effect here."

    @property
    def restart_finds_old_keys(self) -> bool:
        """Whether the store still holds what the last attempt put there."""
        has_own_keys = self.facts.attempts_have_own_keys or self.stack.keys_per_attempt
        return self.agent_hosts_store and not has_own_keys

    @property
    def old_keys_remedy(self) -> str:
        return (
            f"torch {self.stack.torch} restarts gloo ranks on a store that still holds their old "
            "addresses. Use stack.rendezvous=c10d with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, or a "
            "PrefixStore for each attempt (stack.keys_per_attempt)."
        )

    def _given(self, name: str) -> Timeout | None:
        value_s = getattr(self._timeouts, name)
        return None if value_s is None else Timeout(name, value_s, f"timeouts.{name}")

    def _default(self, name: str) -> Timeout:
        nccl = self.stack.backend == "nccl"
        value_s = self.facts.nccl_timeout_s if nccl else self.facts.gloo_timeout_s
        backend = "NCCL" if nccl else "gloo"
        return Timeout(name, value_s, f"torch {self.stack.torch}'s default for {backend}")
