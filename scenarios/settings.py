"""The timeouts and modes in force: the scenario's, else a variable's, else the release's."""

from .pytorch.backends import backend_rules
from .pytorch.launchers import launcher_rules
from .pytorch.nccl import debugs_in_detail, nccl_rules
from .pytorch.restarts import OWN_STORE, Hazard, RestartRules
from .pytorch.timeouts import SET_TIMEOUT, Timeout
from .pytorch.variables import Variables
from .pytorch.versions import facts
from .scenario import Stack, Timeouts
from .steps import MonitoredBarrier, NewGroup, SetTimeout, Step, calls_wait

_INIT_BARRIER = "TORCH_DIST_INIT_BARRIER"
_SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_READ_BY_SOME_STACK = (
    "NCCL_RUNTIME_CONNECT",
    "SLURM_KILL_BAD_EXIT",
    "SLURM_WAIT",
    OWN_STORE,
    _INIT_BARRIER,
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

        self.uses_nccl = stack.transport == "nccl"
        self.backend = backend_rules(stack.backend, stack.torch, is_eager=stack.eager_init)
        self.gloo_beside_nccl = self.backend.gloo_beside_nccl
        self.barrier_on_gloo = self.backend.barrier_on_gloo
        self.ignores_set_timeout = not (self.uses_nccl or known.gloo_timeout_can_change)
        self.can_set_timeout = bool(known.set_timeout_function) and not self.ignores_set_timeout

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
        self.init_barrier = known.init_barrier or variables.number(_INIT_BARRIER, 0) == 1
        self.debug_detail = debugs_in_detail(variables)
        self.agent_hosts_store = self.launcher.has_agents and (
            stack.rendezvous == "static"
            or (known.agent_hosts_c10d_store and not variables.is_one(OWN_STORE))
        )
        self.restart = RestartRules(
            together=stack.rendezvous == "c10d",
            keeps_store=self.agent_hosts_store,
            prefixes_keys=stack.keys_per_attempt
            or (self.agent_hosts_store and known.attempts_have_own_keys),
        )
        rejected = [name for name in variables.rejected if self.uses_nccl or name == _INIT_BARRIER]
        self.rejected_variable = next(iter(rejected), None)
        """One on whose value init raises."""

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

    def raises_in(self, step: Step) -> bool:
        """Whether a step of an NCCL job raises at its group's timeout, with no watchdog's help."""
        on_gloo = step.op == "barrier" and self.barrier_on_gloo
        return on_gloo or (calls_wait(step) and not self.watchdog.runs)

    def timeout_set_by(self, step: Step) -> Timeout | None:
        if isinstance(step, NewGroup):
            own = self.stack.model_copy(update={"backend": step.backend})
            settings = Settings(own, self._timeouts) if step.backend else self
            return settings.group_timeout(step.group, step.timeout)
        if isinstance(step, SetTimeout):
            return self.changed_timeout(step.group, step.timeout)
        return self.monitored_barrier(step.timeout) if isinstance(step, MonitoredBarrier) else None

    @property
    def unused_variables(self) -> list[str]:
        """Those that this release ignores or misreads, or that the model does not know."""
        return self._variables.misread + self._variables.unused

    def is_modelled(self, name: str) -> bool:
        """Whether the variable matters to some stack, under this name or with its other prefix."""
        known = {*_READ_BY_SOME_STACK, *self._variables.consulted, _SHUTDOWN_TIMEOUT}
        return not {name, f"TORCH_{name}"}.isdisjoint({*known, "TORCH_NCCL_ASYNC_ERROR_HANDLING"})

    def why_unused(self, name: str) -> str:
        torch, prefix = self.stack.torch, self.facts.variable_prefix
        if name in self._variables.misread:
            return f"{self._variables.assignment(name)} is read as 0. Write it as a number: 1."
        if name == _SHUTDOWN_TIMEOUT:
            return (
                f"{name} has no effect: torchrun heeds it only when it gets a signal itself. "
                f"After a rank fails, the others always get {self.launcher.grace_s:.0f}s."
            )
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
    def why_set_timeout_fails(self) -> str:
        torch = f"torch {self.stack.torch}"
        if self.ignores_set_timeout:
            return f"set_timeout has no effect: {torch} cannot change a gloo group's timeout."
        return f"set_timeout is taken as written, but {torch} has no function that does it."

    def restart_hazards(self, nodes: int) -> list[Hazard]:
        signals_dump = self.uses_nccl and self.watchdog.runs and self.watchdog.signals_dump
        return self.restart.hazards(nodes, signals_dump=signals_dump)

    @property
    def restart_cure(self) -> dict[str, object]:
        """The overrides under which all nodes restart together, on a store that is new."""
        cure: dict[str, object] = {} if self.restart.together else {"stack.rendezvous": "c10d"}
        if self.facts.agent_hosts_c10d_store and self.agent_hosts_store:
            cure[f"stack.env.{OWN_STORE}"] = 1
        return cure | ({"stack.keys_per_attempt": "false"} if self.stack.keys_per_attempt else {})

    def _given(self, name: str) -> Timeout | None:
        value_s = getattr(self._timeouts, name)
        return None if value_s is None else Timeout(name, value_s, f"timeouts.{name}")

    def _default(self, name: str) -> Timeout:
        stack, rules = self.stack, self.backend
        backend = "gloo" if stack.backend == "gloo" else f'the backend "{stack.backend}"'
        backend = "NCCL" if rules.has_nccl_default else backend
        source = f"torch {stack.torch}'s default for {backend}"
        return Timeout(name, rules.default_timeout_s, source)
