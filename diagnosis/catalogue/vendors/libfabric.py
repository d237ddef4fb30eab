"""What libfabric and NCCL's plugin for it print, on EFA or Slingshot.

Checked against aws-ofi-nccl's source, and public reports. A node without such an adapter warns that
the plugin did not start, and works on: those warnings are left out.
"""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "ofi_completion",
        "network_error",
        "NET/OFI Request {_}completed with error",
        "NET/OFI Remote write completed with error",
        "rx buffer recv completed with error",
        "NET/OFI Unable to retrieve completion queue entries",
        "_handle_error():{line}<warn> err:",
        "report_send_completion():{line}<warn>",
        "NET/OFI Could not send request for device",
        "NET/OFI fi_{_}failed; RC: {errno}, Error:",
        "NET/OFI Error posting",
        "NET/OFI Error in call to fi_send",
        "NET/OFI Unable to post",
        "EFA provider has encountered an internal error",
        "Unresponsive receiver",
        survivable=True,
        says="A transfer over libfabric failed",
        advice=(
            "Check the adapters of {host} and of its peer (fi_info, dmesg -T). If it is always the "
            "same node, leave it out.",
            "The peer may also have died: read the end of its log. FI_LOG_LEVEL=warn names it.",
        ),
    ),
    Sign(
        "ofi_register",
        "network_error",
        "NET/OFI {_}Unable to register memory",
        "NET/OFI Could not register memory",
        "NET/OFI Couldn't register memory",
        survivable=True,
        says="{who} could not register memory with libfabric",
        advice=(
            "Check the limit on locked memory on {host} (ulimit -l), and that libfabric and "
            "aws-ofi-nccl are new enough for this NCCL.",
        ),
    ),
    Sign(
        "ofi_endpoint",
        "network_error",
        *(
            f"NET/OFI Couldn't {step}"
            for step in ("open AV", "open CQ", "allocate endpoint", "enable endpoint")
        ),
        "NET/OFI Creating new endpoint {_}failed",
        survivable=True,
        says="{who} could not open an endpoint in libfabric",
        advice=("Check that fi_info lists the adapters on {host}, inside the container too.",),
    ),
)
