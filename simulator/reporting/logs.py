"""Writes what each rank and launcher would have printed to standard error, a file a rank."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from hangsim.diagnosis import render
from hangsim.diagnosis.logfolder import LAUNCHER_LOG, LogFolder, rank_log
from hangsim.scenarios import ScenarioError
from hangsim.scenarios.pytorch.versions import release
from hangsim.scenarios.steps import Communication, MonitoredBarrier

from ..cluster.network import Network
from ..launchers.launcher import pid
from ..processes.journal import Printed, timestamp
from ..processes.messages import Message
from ..processes.ranks import Ranks

MOST_RANKS = 16_384

_AGENT = "torch.distributed.elastic.multiprocessing.api"
_SIGNALS = {6: "SIGABRT", 9: "SIGKILL", 15: "SIGTERM"}
_NO_TRACEBACK = "To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html"
_FUNCTIONS = {
    "init": "init_process_group",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
}


def check(size: int, folder: str | os.PathLike[str]) -> None:
    """Refuses, before a job of this size is played, what `write` could not do."""
    if size > MOST_RANKS:
        raise ScenarioError(f"--logs: {size:,} files are too many. The limit is {MOST_RANKS:,}.")
    LogFolder(folder).check()


def write(attempts: list[Ranks], network: Network, folder: str | os.PathLike[str]) -> None:
    """`rank3.log` for each rank, and `launcher.log` if a launcher said anything."""
    files: dict[str, list[bytes]] = {rank_log(rank): [] for rank in range(attempts[0].size)}
    for ranks in attempts:
        for name, text in _printed(ranks, network, is_last=ranks is attempts[-1]):
            files.setdefault(name, []).append(f"{text}\n".encode())
    if LogFolder(folder).write(files):
        LogFolder(folder).check()  # Names the file that has appeared since.


def _printed(ranks: Ranks, network: Network, *, is_last: bool) -> Iterator[tuple[str, str]]:
    """Each message, and the file that it goes to."""
    per_node = network.cluster.ranks_per_node
    failed: dict[int, list[int]] = defaultdict(list)
    failed_at = {}
    for line in ranks.journal.lines:
        name = line.text.name if isinstance(line.text, Message) else ""
        for rank in line.ranks.tolist():
            node = rank // per_node
            if name == "torchrun_failed":
                # An agent logs only its first failure. The rest are in its report.
                failed[node].append(rank)
                failed_at[node] = line.at
                if len(failed[node]) > 1:
                    continue
            if line.style in ("launcher", "agent"):
                yield LAUNCHER_LOG, _launcher_header(ranks, line, name, node) + line.text(rank)
            elif _where(ranks, rank) == "rendezvous" and line.style == "raised":
                if rank % per_node == 0:
                    frame = _frame("torch/distributed/elastic/agent/server/api.py", "_rendezvous")
                    yield LAUNCHER_LOG, _traceback(line, rank, [frame])
            else:
                yield rank_log(rank), _from_rank(ranks, line, rank)
    for node, workers in failed.items() if is_last else ():
        yield LAUNCHER_LOG, _report(ranks, network, node, workers, failed_at[node])


def _where(ranks: Ranks, rank: int) -> str:
    return ranks.instruction_of(rank).where


def _from_rank(ranks: Ranks, line: Printed, rank: int) -> str:
    torch = release(ranks.journal.torch)
    step = ranks.instruction_of(rank).step
    # torch starts to prefix a rank's lines once init has returned.
    initialised = _where(ranks, rank) not in ("init", "rendezvous")
    prefix = f"[rank{rank}]:" if initialised and torch >= (2, 2) else ""
    if line.style == "logged":
        stamp = f"{timestamp(line.at):%m%d %H:%M:%S.%f}000".lstrip("0") if torch >= (2, 4) else ""
        return f"{prefix}[E{stamp} ProcessGroupNCCL.cpp:1] {line.text(rank)}"
    if line.style != "raised":
        return line.text(rank)
    frames = [_frame("train.py", re.sub(r"\W", "_", _where(ranks, rank)))]
    from_script = isinstance(line.text, Message) and line.text.name in ("injected_error", "oom")
    in_torch = isinstance(step, Communication | MonitoredBarrier) or (step and step.op == "init")
    if step and in_torch and not from_script:
        function = _FUNCTIONS.get(step.op, step.op)
        frames.append(_frame("torch/distributed/distributed_c10d.py", function))
    prefix = f"{prefix} " if prefix and torch >= (2, 3) else ""
    return "\n".join(prefix + each for each in _traceback(line, rank, frames).split("\n"))


def _frame(file: str, function: str) -> str:
    return f'  File "{file}", line 1, in {function}'


def _traceback(line: Printed, rank: int, frames: list[str]) -> str:
    wording = line.text.wording if isinstance(line.text, Message) else None
    last = f"{(wording and wording.exception) or 'RuntimeError'}: {line.text(rank)}"
    return "\n".join(["Traceback (most recent call last):", *frames, last.removesuffix(": ")])


def _launcher_header(ranks: Ranks, line: Printed, name: str, node: int) -> str:
    time, torch = timestamp(line.at), release(ranks.journal.torch)
    level = {"torchrun_signal": "WARNING", "deepspeed_kill": "INFO"}.get(name, "ERROR")
    stamp = f"[{time:%Y-%m-%d %H:%M:%S},{time.microsecond // 1000:03}]"
    if name.startswith("deepspeed"):
        return f"{stamp} [{level}] [launch.py:1:sigkill_handler] "
    if line.style != "agent":
        return ""
    if torch >= (2, 3):
        return f"{level[0]}{time:%m%d %H:%M:%S.%f} {100 + node} {_AGENT.replace('.', '/')}.py:1] "
    return f"{stamp} {_AGENT}: [{level}] " if torch >= (2, 1) else f"{level}:{_AGENT}:"


def _report(ranks: Ranks, network: Network, node: int, failed: list[int], at: int) -> str:
    """ChildFailedError. Its root cause is only the first exit that the agent saw."""
    torch, per_node = ranks.journal.torch, network.cluster.ranks_per_node
    workers = range(node * per_node, (node + 1) * per_node)
    # Seen on 2.11: it also lists the workers that it ended itself.
    ended = [rank for rank in workers if rank not in failed and ranks.exit_code[rank]]
    entries = []
    for index, rank in enumerate(failed + ended * (release(torch) >= (2, 11))):
        code = int(ranks.exit_code[rank])
        name = _SIGNALS.get(-code)
        received = f"Signal {-code} ({name}) received by PID {pid(rank)}"
        entry = render(
            "torchrun_worker",
            torch,
            index=index,
            time=f"{timestamp(at):%Y-%m-%d_%H:%M:%S}",
            host=network.host(rank),
            rank=rank,
            local_rank=rank % per_node,
            code=code,
            pid=pid(rank),
            signal_name=f" ({name})" if name else "",
            traceback=received if name else _NO_TRACEBACK,
        )
        entries.append(entry)
    others = "\n".join(entries[1:]) or "  <NO_OTHER_FAILURES>"
    report = ranks.journal.message("torchrun_report", first=entries[0], others=others)
    frame = _frame("torch/distributed/launcher/api.py", "launch_agent")
    return _traceback(Printed(at, ranks.all[:0], report, "raised"), failed[0], [frame])
