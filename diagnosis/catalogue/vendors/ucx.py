"""What UCX prints, under MPI or as NCCL's plugin. The words are those of public reports."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "ucx_retries",
        "network_error",
        "Transport retry count exceeded on",
        survivable=True,
        says="A transfer over InfiniBand or RoCE failed",
        advice=(
            "Check the links of {host} and of its peer (ibstat, dmesg -T).",
            "The peer may also have died: read the end of its log.",
        ),
    ),
)
