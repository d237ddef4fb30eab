"""Who was in the job, and which global rank wrote each message."""

from collections import defaultdict

from hangsim.scenarios import RankSet, ScenarioError
from hangsim.scenarios.scenario import Launcher

from ..logs.sightings import Sighting
from ..logs.transcript import Transcript
from .failure import seconds_between

_MOST_PER_NODE = 16


class Roster:
    """The job's ranks and its launcher, as far as the logs show them.

    It fills in the sightings' ranks from file names, labels and groups, where those are sound.
    """

    def __init__(
        self, transcript: Transcript, sightings: list[Sighting], world_size: int | None
    ) -> None:
        self.launcher = _launcher(sightings)
        self.notes: list[str] = []
        self.file_ranks: list[int] = []
        """What the files' names call each rank, if `hangsim run` played only some of a job's."""
        self._sightings = sightings
        self.named_by_file = self._ranks_of_files(transcript)
        """The ranks that have a file of their own."""
        self._ranks_of_processes()
        self.labels_are_ranks = self._trust_labels()
        self.numbers_are_local = self._adopt_local_ranks()
        """Whether some writers are known only by a rank in a group that may not be the world."""
        reported = (each.number("rank") for each in sightings)
        self.present = RankSet(
            {each.rank for each in sightings if each.rank is not None}.union(
                self.named_by_file,
                *(log.speakers for log in transcript.logs.values()),
                (rank for rank in reported if rank is not None),
            )
        )
        """The ranks whose output is evidently among the logs, even if it is nothing."""
        self.workers = self._workers_before_first_exit()
        exits = [each for each in sightings if each.shows("torchrun_failed")]
        self._one_agent = all((seconds_between(exits[0], each) or 0) > 60 for each in exits[1:])
        locals_ = (
            each.number(key) or 0 for each in sightings for key in ("local", "other", "sender")
        )
        least = max(self.present.last + 1 if self.present else 0, self.workers)
        least = max(least, max(locals_, default=0) + 1) if least or any(locals_) else 0
        if world_size is not None and world_size < least:
            raise ScenarioError(
                f"--world-size {world_size}: the logs show rank {least - 1}. "
                f"Give {least} or more, or leave it out."
            )
        counted = (each.number("size") or 0 for each in sightings if each.shows("barrier_count"))
        stated = max([transcript.stated_world_size, *counted])
        self.world_size = world_size or max(least, stated)
        self.is_certain = world_size is not None or stated >= max(least, 2)
        """Whether the world's size is known, or only that it is at least `world_size`."""

    @property
    def world(self) -> RankSet:
        return RankSet(range(self.world_size))

    @property
    def ends_all_at_once(self) -> bool:
        return self.launcher in ("torchrun", "deepspeed")

    @property
    def looks_whole(self) -> bool:
        """A job of 7 or 13 ranks is more likely a larger one whose last ranks said nothing."""
        return self.is_certain or self.world_size % 2 == 0 or self.world_size == 3

    def ranks_at(self, local_rank: int) -> RankSet:
        """The global ranks that a launcher's local rank can be, over every way to fill nodes."""
        fewest = max(local_rank + 1, self.workers * self._one_agent)
        size = self.world_size
        return RankSet([local_rank]) | RankSet.union(
            RankSet(range(local_rank, size, per_node))
            for per_node in range(fewest, min(size, _MOST_PER_NODE + 1))
            if size % per_node == 0 or (not self.is_certain and size % 2)
        )

    def _ranks_of_files(self, transcript: Transcript) -> RankSet:
        claims = {
            name: log.claimed_rank
            for name, log in transcript.logs.items()
            if log.claimed_rank is not None
        }
        if self._is_renumbered(transcript, claims):
            self.file_ranks = sorted(set(claims.values()))
            places = {rank: place for place, rank in enumerate(self.file_ranks)}
            claims = {name: places[rank] for name, rank in claims.items()}
        timed_out = defaultdict(set)
        for each in self._sightings:
            if each.shows("watchdog_timeout") and each.local is not None:
                timed_out[each.file, each.number("seq")].add(each.local)
        shared = {name for (name, _), ranks in timed_out.items() if len(ranks) > 1}
        if any(
            transcript.logs[name].speakers - {rank} or name in shared
            for name, rank in claims.items()
        ):
            self.notes.append(
                "The files' names differ from the ranks in their lines. Ranks are as in the lines."
            )
            return RankSet()
        for each in self._sightings:
            if each.rank is None and not each.is_launchers:
                each.rank = claims.get(each.file)
        # A launcher's log often repeats the ranks' own files, without saying whose line is whose.
        writers = defaultdict(list)
        for each in self._sightings:
            if each.file in claims:
                writers[each.text].append(each.rank)
        for each in self._sightings:
            if each.rank is None and not each.is_launchers and writers[each.text]:
                each.rank = writers[each.text].pop()
        return RankSet(claims.values())

    def _ranks_of_processes(self) -> None:
        """NCCL signs its lines with a host and a process id, which torchrun's report has too."""
        ranks = {
            (each.fields["host"].partition(".")[0], each.fields["pid"]): each.number("rank")
            for each in self._sightings
            if each.shows("torchrun_report") and "host" in each.fields
        }
        for each in self._sightings:
            if each.rank is None and "writer_pid" in each.fields:
                each.rank = ranks.get((each.fields["host"], each.fields["writer_pid"]))

    def _is_renumbered(self, transcript: Transcript, claims: dict[str, int]) -> bool:
        """Whether files named for ranks 0, 8 and 11 hold processes that call themselves 0 to 2."""
        places = {rank: place for place, rank in enumerate(sorted(set(claims.values())))}
        voices = [(rank, transcript.logs[name].speakers) for name, rank in claims.items()]
        if any(speakers - {places[rank]} for rank, speakers in voices):
            return False
        reported = {each.number("rank") for each in self._sightings if "rank" in each.fields}
        return any(speakers - {rank} for rank, speakers in voices) or (
            reported == set(places.values()) != set(places)
        )

    def _trust_labels(self) -> bool:
        """srun often runs one task a node, so a label counts only if it keeps matching the rank."""
        pairs = {
            (each.label, each.local if each.rank is None else each.rank)
            for each in self._sightings
            if each.label is not None and (each.rank, each.local) != (None, None)
        }
        if len(pairs) < 2 or any(label != rank for label, rank in pairs):
            return False
        for each in self._sightings:
            if each.rank is None and not each.is_launchers:
                each.rank = each.label
        return True

    def _adopt_local_ranks(self) -> bool:
        """`[Rank 3]` counts within a group. It is the global rank only in the default group."""
        spoken = [each for each in self._sightings if each.local is not None]
        known = [each for each in spoken if each.rank is not None]
        differ = any(each.rank != each.local for each in known)
        subgroups = any(each.group not in (None, "0") for each in spoken)
        assumed = False
        for each in spoken:
            if each.rank is None and (each.group == "0" or not (differ or subgroups)):
                each.rank = each.local
                assumed |= each.group is None and not known
        return assumed and not any(each.group == "0" for each in spoken)

    def _workers_before_first_exit(self) -> int:
        """At least: those that an agent signalled, and those that it reports as failed."""
        signalled: dict[str, set[str]] = defaultdict(set)
        for each in self._sightings:
            if each.shows("torchrun_signal"):
                signalled[each.file].add(each.fields["pid"])
            elif each.shows("torchrun_failed") and "pid" in each.fields:
                workers = len(signalled[each.file] | self._reported_with(each))
                return max(workers, (each.number("local_rank") or 0) + 1)
        return 0

    def _reported_with(self, failed: Sighting) -> set[str]:
        """The process ids in the report that has this one. Its ranks all lie on one node."""
        nodes: dict[int, set[str]] = defaultdict(set)
        for each in self._sightings:
            if each.file == failed.file and {"rank", "local_rank", "pid"} <= each.fields.keys():
                first = int(each.fields["rank"]) - int(each.fields["local_rank"])
                nodes[first].add(each.fields["pid"])
        pid = failed.fields["pid"]
        return next((pids for pids in nodes.values() if pid in pids), {pid})


def _launcher(sightings: list[Sighting]) -> Launcher | None:
    families = {sign.partition("_")[0] for each in sightings for sign in each.signs}
    if "torchrun" in families or any("agent" in each.fields for each in sightings):
        return "torchrun"
    if "deepspeed" in families:
        return "deepspeed"
    return "slurm" if "srun" in families else None
