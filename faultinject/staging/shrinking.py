"""Fits a scenario onto one small machine: fewer ranks, less time, smaller tensors."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from hangsim.scenarios import (
    RankSet,
    Scenario,
    ScenarioError,
    Settings,
    Step,
    format_duration,
    format_size,
    matches,
    walk,
)
from hangsim.scenarios.pytorch.launchers import LAUNCHERS
from hangsim.scenarios.pytorch.restarts import HEAD_START_S
from hangsim.scenarios.steps import (
    Checkpoint,
    Communication,
    Loop,
    Pipeline,
    Rooted,
    Spread,
    Transfer,
    Work,
    has_random_durations,
    triggers,
)

from ..agent.effects import EFFECTS
from ..protocol.plan import BackendName
from ..supervisor.job import MOST_RANKS

#: A job of up to this many ranks is played whole, and a named set of up to this many is kept whole.
_FEW_RANKS = 8
_USUAL_RANKS = 4
_MOST_RANKS_UNASKED = 16
#: What the shortest timeout becomes. The store's waits expire on whole seconds, and NCCL takes
#: seconds to build a communicator on a shared GPU.
_SHORTEST_TIMEOUT_S = {"gloo": 3.0, "nccl-emulated": 3.0, "nccl": 10.0}
#: How far apart a timeout and one rank's lateness should stay, and how long the shortest timeout
#: may grow for the sake of it. A wait for the store's clients runs over by up to a second.
_MARGIN_S = 2.0
_LONGEST_SHORTEST_S = 10.0
#: Loops are cut when the job would take longer than this.
_LONGEST_JOB_S = 20.0
#: What a collective costs on a small, busy machine.
_CALL_S = 0.004
#: Under fast-forward work takes no time, but skipping it costs as much as so many collectives.
_JUMPS_COST = 5
#: Real NCCL must get more than its buffers hold, or a large send would not wait for its receiver.
_LARGEST_TENSOR_BYTES = {"gloo": 1 << 20, "nccl-emulated": 1 << 20, "nccl": 128 << 20}
#: How many random durations a step gets, over all ranks. After that they repeat.
_MOST_RANDOM_DURATIONS = 20_000_000
_MOST_ITERATIONS = 10_000


@dataclass(frozen=True)
class Shrunk:
    """A scenario, and by how much its world, its times and its tensors are cut to play it."""

    #: With its loops as they will be played; all else is still at full size.
    scenario: Scenario
    #: The scenario's ranks that are played, in order.
    kept: list[int]
    time_scale: float
    #: The real size for each of the scenario's.
    sizes: dict[int, int]
    #: About how long the job takes if nothing times out, in real seconds.
    expected_s: float
    notes: list[str]


def shrink(
    scenario: Scenario,
    backend: BackendName,
    ranks: int | None,
    time_scale: float | None,
    *,
    fast_forward: bool = False,
) -> Shrunk:
    notes = []
    kept = _keep(scenario, ranks)
    if len(kept) < scenario.world_size:
        notes.append(
            f"Shrunk from {scenario.world_size:,} ranks to {len(kept)}: {RankSet(kept).label}. "
            f"The processes' own messages call them 0-{len(kept) - 1}."
        )
    shortest_s = min(timeouts(scenario))
    scale = time_scale or (1.0 if fast_forward else _time_scale(scenario, backend))
    if scale != 1:
        notes.append(
            f"Times were multiplied by {scale:.3g} ({format_duration(shortest_s)} took "
            f"{format_duration(shortest_s * scale)}) and are reported in the scenario's own."
        )
    length_s = _real_length_s(scenario, scenario.program, 0.0 if fast_forward else scale)
    if time_scale is None and length_s * (_JUMPS_COST if fast_forward else 1) > _LONGEST_JOB_S:
        scenario = _with_shorter_loops(scenario, notes)
    steps = [step for _, step in walk(scenario.program)]
    asked = sorted({step.size for step in steps if isinstance(step, Communication)})
    largest = _LARGEST_TENSOR_BYTES[backend]
    large = [size for size in asked if size > largest]
    # Sizes that differ must still differ, since a mismatch may be the scenario's point.
    sizes = {size: size for size in asked}
    sizes |= {size: largest + 512 * (at + 1) for at, size in enumerate(large)}
    if large:
        notes.append(f"Tensors larger than {format_size(largest)} were cut to about that.")
    held_s = sum(getattr(each, "duration", None) or 0 for each in scenario.faults)
    expected_s = _real_length_s(scenario, scenario.program, scale) + held_s * scale
    return Shrunk(scenario, kept, scale, sizes, expected_s, notes)


def timeouts(scenario: Scenario) -> list[float]:
    """Those that the job could run into."""
    settings = Settings(scenario.stack, scenario.timeouts)
    found = [settings.process_group.value_s, settings.store.value_s]
    set_by_steps = (settings.timeout_set_by(step) for _, step in walk(scenario.program))
    found += [timeout.value_s for timeout in set_by_steps if timeout]
    tripped = {EFFECTS[fault.fault].trips for fault in scenario.faults}
    if settings.watchdog.heartbeat and "heartbeat" in tripped:
        found.append(settings.watchdog.heartbeat.value_s)
    is_cut = "ib_retry" in tripped
    uses_infiniband = scenario.cluster.nodes > 1 and scenario.cluster.inter_node == "infiniband"
    if (
        is_cut
        and uses_infiniband
        and scenario.stack.transport == "nccl"
        and settings.nccl.ib_retry_s
    ):
        found.append(settings.nccl.ib_retry_s)
    if meets_late(scenario):
        found.append(settings.rendezvous.value_s)
    if wait_s := (settings.launcher.outer or settings.launcher).wait_s:
        found.append(wait_s)
    return found + ([settings.job.value_s] if settings.job else [])


def _time_scale(scenario: Scenario, backend: BackendName) -> float:
    """As small as leaves no doubt about which comes first, a late rank or a timeout."""
    limits = timeouts(scenario)
    gaps = [abs(each - limit) for each in _lateness(scenario) for limit in limits]
    gaps += (each - HEAD_START_S for each in head_starts(scenario))
    clear = min(_MARGIN_S / max(min(gaps, default=inf), 1e-9), _LONGEST_SHORTEST_S / min(limits))
    return min(1.0, max(clear, _SHORTEST_TIMEOUT_S[backend] / min(limits)))


def _lateness(scenario: Scenario) -> list[float]:
    """How far each step that only some ranks take, and each fault, puts those behind the rest."""
    steps = (step for _, step in walk(scenario.program) if step.ranks is not None)
    lateness = [getattr(step, "takes", None) for step in steps]
    lateness += (getattr(fault, "duration", None) for fault in scenario.faults)
    return [each for each in lateness if isinstance(each, float)]


def head_starts(scenario: Scenario) -> list[float]:
    """Those that may let a restarted first rank replace an old NCCL id before others read it."""
    settings = Settings(scenario.stack, scenario.timeouts)
    finds_old_keys = "old_keys" in settings.restart_hazards(scenario.cluster.nodes)
    if not (scenario.stack.max_restarts and settings.uses_nccl and finds_old_keys):
        return []
    return [each for each in _lateness(scenario) if each > HEAD_START_S]


def meets_late(scenario: Scenario) -> bool:
    """Whether a fault strikes a node's torchrun before its rendezvous."""
    at_rendezvous = any(fault.at_op == "rendezvous" for fault in scenario.faults)
    return at_rendezvous and LAUNCHERS[scenario.stack.launcher].has_agents


def random_durations(
    scenario: Scenario, kept: Sequence[int] | None
) -> Iterator[tuple[int, list[list[float]]]]:
    """For each step that has them: its number, and the kept ranks' seconds in each iteration."""
    from hangsim.scenarios.draws import draw

    steps = list(walk(scenario.program))
    loops = {path: step.times for path, step in steps if isinstance(step, Loop)}
    for number, (path, step) in enumerate(steps):
        if isinstance(step, Work | Checkpoint) and isinstance(step.takes, Spread):
            iterations = 1
            for depth in range(2, len(path), 2):
                iterations *= max(1, loops[path[:depth]])
            iterations = min(
                iterations, _MOST_ITERATIONS, _MOST_RANDOM_DURATIONS // scenario.world_size
            )
            rows = (
                draw(step.takes, scenario.seed, number, each, scenario.world_size)
                for each in range(iterations)
            )
            yield number, [(each if kept is None else each[list(kept)]).tolist() for each in rows]


def _keep(scenario: Scenario, asked: int | None) -> list[int]:
    world = scenario.world_size
    if asked is not None and not 1 <= asked <= min(world, MOST_RANKS):
        raise ScenarioError(
            f"--ranks {asked}: give 1 to {min(world, MOST_RANKS)}. The scenario has {world:,} "
            f"ranks, and one machine plays at most {MOST_RANKS}."
        )
    if world == asked or (asked is None and world <= _FEW_RANKS):
        return list(range(world))
    most = asked or _MOST_RANKS_UNASKED
    kept = _closed(scenario, set(_named(scenario)), MOST_RANKS)
    if len(kept) > most:
        needed = f"{len(kept)}" if len(kept) <= MOST_RANKS else f"more than {MOST_RANKS}"
        way_out = f"Give --ranks {needed}" if len(kept) <= MOST_RANKS else "Name fewer ranks"
        raise ScenarioError(
            f"{scenario.name} cannot be shrunk to {most} ranks: it takes {needed} to keep those "
            f"that it names and two members of each of their groups. {way_out}, or simulate it."
        )
    per_node = scenario.cluster.ranks_per_node
    for rank in itertools.chain(_slowest(scenario), [per_node, 1, per_node + 1], range(MOST_RANKS)):
        if len(kept) < (asked or _USUAL_RANKS) and rank < world:
            grown = _closed(scenario, kept | {rank}, most)
            kept = grown if len(grown) <= most else kept
    return sorted(kept)


def _named(scenario: Scenario) -> Iterator[int]:
    yield 0
    steps = [step for _, step in walk(scenario.program)]
    sets = [each.ranks for each in (*steps, *scenario.faults) if each.ranks]
    for ranks in sets:
        yield from ranks if len(ranks) <= _FEW_RANKS else itertools.islice(ranks, 2)
        # Who is left out of a broad set matters as much as who is in it.
        if len(ranks) > _FEW_RANKS:
            yield from itertools.islice(scenario.world - ranks, 2)
    if scenario.expect and scenario.expect.culprits:
        yield scenario.expect.culprits.first
    for name in _groups_made(scenario):
        yield scenario.layout(name).ranks.first


def _groups_made(scenario: Scenario) -> list[str]:
    return [step.group for step in scenario.program if step.op == "new_group"]


def _slowest(scenario: Scenario) -> Iterator[int]:
    """The rank with the longest random duration is the likeliest to trip a timeout."""
    if has_random_durations(scenario.program):
        for _, iterations in random_durations(scenario, None):
            longest = max(iterations, key=max)
            yield longest.index(max(longest))


def _closed(scenario: Scenario, ranks: set[int], most: int) -> set[int]:
    """The ranks with all those that they need. It stops growing once it is over `most`."""
    kept, unchecked = set(ranks), sorted(ranks)
    while unchecked and len(kept) <= most:
        rank = unchecked.pop(0)
        for needed in _needs(scenario, rank, kept):
            if needed not in kept:
                kept.add(needed)
                unchecked.append(needed)
    return kept


def _needs(scenario: Scenario, rank: int, kept: set[int]) -> Iterable[int]:
    for _, step in walk(scenario.program):
        if isinstance(step, Rooted | Transfer) and rank in scenario.ranks_of(step):
            layout = scenario.layout(step.group)
            members = layout.members(rank)
            other = step.root if isinstance(step, Rooted) else step.peer
            if not isinstance(other, str):
                yield members[layout.index(other)]
            elif step.ranks is not None:
                neighbour = members.index(rank) + (1 if other == "next" else -1)
                yield from members[neighbour : neighbour + 1] if neighbour >= 0 else ()
    # A node's first rank is the one that faces the other nodes.
    yield rank - rank % scenario.cluster.ranks_per_node
    for name in (*_groups_made(scenario), None):
        layout = scenario.layout(name)
        if rank in layout.ranks:
            # The first member publishes the NCCL id, so no other may move up into its place.
            members = layout.members(rank)
            yield members[0]
            if len(kept.intersection(members)) < 2:
                yield from members[1:2]


def _real_length_s(scenario: Scenario, steps: Sequence[Step], scale: float) -> float:
    bandwidth = min((getattr(fault, "bandwidth", inf) for fault in scenario.faults), default=inf)
    total = 0.0
    for step in steps:
        if isinstance(step, Loop):
            total += step.times * _real_length_s(scenario, step.body, scale)
        elif isinstance(step, Work | Checkpoint):
            total += scale * (step.takes.p99 if isinstance(step.takes, Spread) else step.takes)
        elif isinstance(step, Pipeline):
            slots = step.microbatches + scenario.layout(step.group).size - 1
            total += slots * (scale * (step.forward + step.backward) + 4 * _CALL_S)
        else:
            total += _CALL_S + scale * 2 * getattr(step, "size", 0) / bandwidth
    return total


def _with_shorter_loops(scenario: Scenario, notes: list[str]) -> Scenario:
    """Leaves out iterations that only repeat the others, if the outcome cannot depend on them."""
    steps = list(triggers(scenario.program))
    if (
        scenario.horizon
        or scenario.timeouts.job
        or any(fault.after is not None for fault in scenario.faults)
        or any(isinstance(step, Loop) and step.ranks is not None for step in steps)
        or has_random_durations(scenario.program)
    ):
        return scenario
    cued = [fault.nth for fault in scenario.faults if any(matches(fault, s) for s in steps)]
    enough = max(cued, default=0) + 10

    def cut(step: Step) -> Step:
        if not isinstance(step, Loop):
            return step
        return step.model_copy(
            update={"times": min(step.times, enough), "body": tuple(map(cut, step.body))}
        )

    if any(isinstance(step, Loop) and step.times > enough for step in steps):
        notes.append(f"Loops were cut to {enough} iterations, so later times come early.")
    return scenario.model_copy(update={"program": tuple(map(cut, scenario.program))})
