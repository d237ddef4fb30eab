"""What the rank monitor of NVIDIA's Resiliency Extension prints. Checked against its source."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "nvrx_timeout",
        "heartbeat_timeout",
        "Did not get initial heartbeat. Waited {seconds}",
        "Did not get subsequent heartbeat. Waited {seconds}",
        "has been open for {_}seconds. Timeout is {seconds}",
        "Was out of section for {_}seconds. Timeout is {seconds}",
        says="NVRx's monitor heard nothing from a rank{length}",
        blames_nobody="the ranks that wait for a stuck one miss their heartbeats too.",
        advice=(
            "Collect Flight Recorder dumps, and diagnose them with the logs.",
            "If a step or a checkpoint may take that long, raise ft_launcher's timeout for it.",
        ),
    ),
)
