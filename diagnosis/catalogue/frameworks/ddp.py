"""What DistributedDataParallel and the object collectives raise. Checked against torch 2.13."""

from ..vocabulary import Sign, Vocabulary

VOCABULARY = Vocabulary(
    Sign(
        "unused_parameters",
        "mismatch",
        "Expected to have finished reduction in the prior iteration",
        "Your training graph has changed in this iteration",
        says="{who} left out some of DDP's all_reduce calls, as some parameters got no gradient",
        blames_writer="DDP raises that where the gradients are missing.",
        advice=(
            "Make every parameter take part in the loss on every rank and step, or pass "
            "find_unused_parameters=True to DDP.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL names the unused parameters.",
        ),
    ),
    # DDP refuses a model without parameters, so this 0 is a buffer that was never filled.
    Sign(
        "no_parameters_heard",
        "collective_timeout",
        "has inconsistent 0 params",
        advice=(
            "The models need not differ: 0 params is what DDP reads when its first all_gather "
            "does not finish. See where {who} is while it hangs: py-spy dump --pid PID.",
        ),
    ),
    Sign(
        "models_differ",
        "mismatch",
        "but Rank {local} has {count} params, while rank {other} has inconsistent {other_count}",
        "DDP expects same model across all ranks",
        "of the same param in process 0",
        role="wrapper",
        says="{who} found that the ranks gave DDP different models",
        advice=("Give DDP the same model on every rank, with the same parameters frozen.",),
    ),
    Sign(
        "garbled_object",
        "mismatch",
        "Tried to allocate more than 1EB memory",
        says="{who} read another call's bytes as an object or its size{function}",
        blames_nobody="the rank that reads such bytes need not be the one that strayed.",
        advice=(
            "The ranks are out of sync, and using less memory cannot help. Look for a collective "
            "that not every rank makes before it: TORCH_DISTRIBUTED_DEBUG=DETAIL raises there.",
            "Call torch.cuda.set_device(local_rank) before any object collective.",
        ),
    ),
)
