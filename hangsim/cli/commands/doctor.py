"""`hangsim doctor`."""

import json
from typing import Literal, NamedTuple

from rich.table import Table
from rich.text import Text

from hangsim.reports import terminal

from ..options import JsonOption

_STYLES = {"yes": "green", "fallback": "yellow", "no": "red"}


class HostCheck(NamedTuple):
    """Whether this host can run one backend or inject one kind of fault, and how or why not."""

    name: str
    available: Literal["yes", "fallback", "no"]
    detail: str


def doctor(as_json: JsonOption = False) -> None:
    """List what this host can run and inject."""
    checks = _checks()
    if as_json:
        print(json.dumps({"version": 1, "abilities": [f._asdict() for f in checks]}, indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=34)
    for name, available, detail in checks:
        table.add_row(Text(name, "bold"), Text(available, _STYLES[available]), Text(detail))
    terminal.print_trimmed(terminal.console(), table)


def _checks() -> list[HostCheck]:
    from hangsim.faultinject import host
    from hangsim.faultinject.errors import UnsupportedError
    from hangsim.faultinject.report.remarks import untested

    simulation = HostCheck("simulate", "yes", "needs neither torch nor Linux")
    try:
        torch = host.require_torch()
    except UnsupportedError as error:
        return [simulation, HostCheck("run, crosscheck, inject", "no", str(error))]
    nccl, shm, network = host.nccl(), host.private_shm(), host.private_network()

    def either(
        name: str, ability: host.Ability, how: str, fallback: str | None = None
    ) -> HostCheck:
        if ability:
            return HostCheck(name, "yes", how)
        if fallback:
            return HostCheck(name, "fallback", f"{fallback}, as {ability.obstacle}")
        return HostCheck(name, "no", str(ability.obstacle))

    return [
        simulation,
        HostCheck("gloo", "yes", untested(torch) or f"torch {torch}"),
        either("nccl-emulated", host.emulation(), "NCCL's failures on a CPU"),
        either("nccl", nccl, f"GPUs: {host.gpus()}; further ranks share them"),
        either("--fast-forward", host.fast_forward(), "on one machine, without real NCCL"),
        HostCheck("delay, hang, exit, error, skip", "yes", "in the rank's own thread"),
        HostCheck("kill, freeze", "yes", "by SIGKILL and SIGSTOP"),
        either("oom, cuda_error", nccl, "on the GPU, with nccl", "raises CUDA's message"),
        either("kernel_hang", nccl, "on the GPU, with nccl", "only with nccl-emulated"),
        HostCheck("watchdog_stall", "fallback", "only with nccl-emulated"),
        either("shm_quota", shm, "a private /dev/shm", "in-process, for torch's shared tensors"),
        either("partition, slow_link", network, "in a private network"),
        either("store_loss, store_stall", network, "in a private network", "in-process"),
    ]
