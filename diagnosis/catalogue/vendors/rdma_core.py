"""What rdma-core's driver for Mellanox adapters prints. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "mlx5_completion",
        "network_error",
        "got completion with error:",
        survivable=True,
        says="A transfer over InfiniBand or RoCE failed",
        advice=(
            "Run with NCCL_DEBUG=WARN, which gives the peer and the error's number.",
            "Check the adapter on {host} (ibstat, dmesg -T). If GPU memory is what it cannot "
            "reach, NCCL_NET_GDR_LEVEL=LOC helps: then turn off PCIe ACS or the IOMMU.",
        ),
    ),
    prefix=r"mlx5: (?P<host>[\w.-]{1,80}): got",
)
