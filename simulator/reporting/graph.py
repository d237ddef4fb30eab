"""Reads the wait-for graph off the gates and channels, and says what each rank was doing."""

from collections.abc import Iterator

import numpy as np

from hangsim.diagnosis import WaitGraph
from hangsim.scenarios import RankSet

from ..c10d.distributed import Distributed
from ..c10d.gate import Gate
from ..cluster.network import Network
from ..processes.ranks import Ranks
from ..time.arrays import Ints, Mask, set_of, split
from ..time.clock import seconds
from .folding import folded


def wait_graph(
    ranks: Ranks,
    network: Network,
    gates: list[Gate],
    distributed: Distributed,
    reporters: Mask | None,
) -> WaitGraph:
    """The job as it stands. With `reporters`, only what leads from them."""
    reporters = np.zeros(ranks.size, np.bool_) if reporters is None else reporters
    channels, streams = distributed.channels, distributed.streams
    stalled = ranks.running & (ranks.held | ranks.frozen)
    # The watchdog of a rank that is held up still minds the calls that it has queued.
    is_heard = ~stalled | (reporters & ranks.show("collective_timeout"))
    counted = (ranks.running | reporters) & is_heard & ~ranks.failed
    parts = [edges for gate in gates for edges in gate.edges(counted)]
    parts += [edges for channel in channels for edges in channel.edges(counted, reporters)]
    parts += distributed.monitor.edges()
    waits = folded(ranks, parts, reporters) if parts else []

    device_stalled = streams.hung & (streams.queued > 0)
    stalled |= ranks.running & (device_stalled | (network.island != 0))
    dissenters = [found for channel in channels for found in channel.dissenters()]
    states = [(set_of(odd), text) for odd, text in dissenters]
    return WaitGraph(
        at_s=seconds(ranks.clock.now),
        waits=waits,
        reporters=set_of(reporters),
        failed=set_of(ranks.failed),
        mismatched=RankSet.union(odd for odd, _ in states),
        stalled=set_of(stalled),
        working=set_of(ranks.running & ~stalled),
        states=states
        if states and not ranks.failed.any()
        else list(_states(ranks, network, distributed)),
    )


def _states(
    ranks: Ranks, network: Network, distributed: Distributed
) -> Iterator[tuple[RankSet, str]]:
    store, streams, caps = distributed.store, distributed.streams, network.bandwidth_cap
    conditions: tuple[tuple[Mask, str], ...] = (
        (~ranks.launched, "had not been restarted"),
        (ranks.have("killed"), "was killed in {}"),
        (ranks.have("exited"), "exited before {}"),
        (ranks.have("completed"), "had finished"),
        (ranks.failed & ranks.show("oom"), "ran out of GPU memory in {}"),
        (ranks.failed & ranks.show("shm_exhausted"), "found no room in /dev/shm in {}"),
        (ranks.failed & ranks.show("cuda_error"), "had a CUDA error in {}"),
        (ranks.failed & ranks.show("heartbeat_timeout"), "had a stuck watchdog thread"),
        (ranks.failed, "raised in {}"),
        (~ranks.alive, "was gone"),
        (ranks.frozen, "was frozen in {}"),
        (ranks.held, "was stalled before {}"),
        (network.island != 0, "was cut off from the network"),
        (streams.hung, "had queued a kernel that never ran"),
        (store.lost & (not store.gone), "had lost the store"),
        (np.isfinite(caps) if caps is not None else ~ranks.alive, "had a slow link"),
        (ranks.at_work, "was in {}, which takes {}"),
        (store.silent, "had no answer from the store"),
        (ranks.journal.reporters, "was in {} when time ran out"),
        (streams.syncing, "came late to {}"),
        (ranks.alive, "was in {}"),
    )
    untold = np.ones(len(ranks.all), np.bool_)
    for holds, template in conditions:
        told = np.flatnonzero(untold & holds)
        untold &= ~holds
        texts: dict[str, list[Ints]] = {}
        for position, here in split(told, ranks.position[told]):
            instruction = ranks.instructions[position]
            text = template.format(instruction.where, instruction.takes)
            texts.setdefault(text, []).append(here)
        for text, parts in texts.items():
            yield set_of(np.concatenate(parts)), text
