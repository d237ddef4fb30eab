"""The figures behind `cluster.hardware`."""

from dataclasses import dataclass, replace

from hangsim.scenarios import Cluster
from hangsim.scenarios.hardware import Link, Links

_US = 1e-6
_GB = 1e9


@dataclass(frozen=True)
class Fabric:
    """How fast GPUs and their links are. Bandwidths are one rank's, in bytes a second."""

    launch_s: float
    local_hop_s: float
    local_bandwidth: float
    switch_bandwidth: float
    """Of an all-reduce inside the NVSwitch; 0 where the switch cannot reduce."""
    network_hop_s: float
    network_bandwidth: float


# Launch, NVLink hop, NVLink and in-switch bandwidth. Fitted to public nccl-tests tables, but for
# the B200's NVLink, which none of them shows.
_GPUS = {
    "a100": (27 * _US, 0.54 * _US, 230 * _GB, 0.0),
    "h100": (14 * _US, 0.16 * _US, 350 * _GB, 250 * _GB),
    "b200": (8.5 * _US, 0.9 * _US, 640 * _GB, 560 * _GB),
}
# Hop and bandwidth. Fitted: EFA on A100 and H100, InfiniBand on H100 and B200. The rest are
# nominal line rates; Ethernet is 100 Gbit/s for a node of eight.
_NETWORKS = {
    "a100-infiniband": (5 * _US, 24 * _GB),
    "h100-infiniband": (5 * _US, 48 * _GB),
    "b200-infiniband": (5 * _US, 48 * _GB),
    "a100-efa": (35 * _US, 5.3 * _GB),
    "h100-efa": (15 * _US, 48 * _GB),
    "b200-efa": (15 * _US, 48 * _GB),
    **{f"{gpu}-ethernet": (30 * _US, 1.4 * _GB) for gpu in _GPUS},
}
# Hop and bandwidth within a node that has no NVLink to use. Nominal.
_SLOWER_LOCAL_LINKS = {"shm": (1 * _US, 12 * _GB), "socket": (20 * _US, 3 * _GB)}


def fabric(cluster: Cluster) -> Fabric:
    own = cluster.hardware if isinstance(cluster.hardware, Links) else Links()
    gpu, _, network = ("h100" if cluster.hardware is own else str(cluster.hardware)).partition("-")
    network = network or ("ethernet" if cluster.inter_node == "socket" else "infiniband")
    preset = Fabric(*_GPUS[gpu], *_NETWORKS[f"{gpu}-{network}"])
    local = _figures(own.intra_node) or _SLOWER_LOCAL_LINKS.get(cluster.intra_node)
    if local:
        preset = replace(preset, local_hop_s=local[0], local_bandwidth=local[1], switch_bandwidth=0)
    if remote := _figures(own.inter_node):
        preset = replace(preset, network_hop_s=remote[0], network_bandwidth=remote[1])
    return preset


def _figures(link: Link | None) -> tuple[float, float] | None:
    return (link.latency, link.bandwidth) if link else None
