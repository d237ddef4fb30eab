"""The nodes on which a failure began, as NCCL, Ray, Slurm or torchrun name them."""

from hangsim.diagnosis.causality import TIMEOUTS
from hangsim.scenarios import RankSet

from ..reconstruction.inquiry import Inquiry

_MOST_HOSTS = 3
"""A failure on more is not the fault of a node."""


def hosts_of(inquiry: Inquiry, culprits: RankSet) -> list[str]:
    failure = inquiry.failure
    if failure.symptom in (*TIMEOUTS, "peer_lost", "store_lost"):
        return []  # Its writers are the victims.
    witnesses = [
        each
        for each in failure.at_first
        if "host" in each.fields
        and not (each.weak and each.shows("torchrun_report", "srun_failed"))
    ] or [
        each
        for each in inquiry.sightings
        if each.shows("torchrun_report") and int(each.fields.get("rank", -1)) in culprits
    ]
    hosts = dict.fromkeys(each.fields["host"] for each in witnesses if "host" in each.fields)
    return list(hosts) if len(hosts) <= _MOST_HOSTS else []
