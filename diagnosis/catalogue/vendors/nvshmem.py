"""What NVSHMEM prints, as under DeepEP. Checked against its source, and public reports."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "nvshmem_connect",
        "network_error",
        "non-zero status: {errno} ibv_modify_qp failed",
        "non-zero status: {errno} connect EPS failed",
        "nvshmem setup connections failed",
        survivable=True,
        says="NVSHMEM could not connect over RDMA",
        advice=(
            "NVSHMEM does not read NCCL's variables. Check that NVSHMEM_HCA_LIST and "
            "NVSHMEM_IB_GID_INDEX choose adapters that reach each other.",
        ),
    ),
)
