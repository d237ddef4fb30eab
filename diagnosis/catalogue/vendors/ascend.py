"""What torch_npu and HCCL print on Huawei's Ascend. The words are those of public reports."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "hccl_timeout",
        "collective_timeout",
        "Getting socket times out",
        "wait execution of the Notify register times out",
        "hccl fftsplus task timeout",
        says="{who} waited{length} for a peer in HCCL{call}",
    ),
    Sign("npu_oom", "oom", "NPU out of memory", survivable=True),
    Sign(
        "npu_call_failed",
        None,
        "OPS function error",
        "NPU function error",
        "ACL stream synchronize failed",
        role="wrapper",
    ),
    Sign("npu_rank", None, ", Device:{device}, RankID:{worker})"),
)
