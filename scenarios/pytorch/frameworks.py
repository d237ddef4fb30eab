"""The training frameworks that call init_process_group for a script, and how each is set up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrameworkRules:
    """Lines are formats of `timedelta`, `seconds` and `minutes`: Python, or shell after `$ `."""

    init_file: str
    """A pattern for the path of the file from which it has init called."""
    timeout_s: float
    """The default group's on NCCL, unless the user gives another."""
    timeout_line: str
    shares_timeout: bool = False
    """Whether the groups that it makes get that timeout too."""
    later_timeout_s: float | None = None
    """What it changes every group's timeout to, once training is under way."""
    later_timeout_line: str | None = None
    interval_line: str | None = None
    """A format of `steps`. None if the script itself decides when to save."""
    background_lines: tuple[str, ...] = ()
    """Those that make it write checkpoints in the background, if it can."""


FRAMEWORKS = {
    "torchtitan": FrameworkRules(
        r"/torchtitan/distributed/",
        300.0,
        "$ torchrun ... --comm.init_timeout_seconds={seconds}",
        later_timeout_s=100.0,
        later_timeout_line="$ torchrun ... --comm.train_timeout_seconds={seconds}",
        interval_line="$ torchrun ... --checkpoint.interval={steps}",
        background_lines=("$ torchrun ... --checkpoint.async_mode=async",),
    ),
    "megatron": FrameworkRules(
        r"/megatron/(training/)?initialize\.py",
        600.0,
        "$ torchrun ... --distributed-timeout-minutes {minutes}",
        shares_timeout=True,
        later_timeout_line="$ torchrun ... --distributed-timeout-seconds-after-init {seconds}",
        interval_line="$ torchrun ... --save-interval {steps}",
        background_lines=(
            "$ torchrun ... --ckpt-format torch_dist --async-save --use-persistent-ckpt-worker",
        ),
    ),
    "lightning": FrameworkRules(
        r"lightning(_fabric)?/(\w+/)?strategies/",
        1800.0,
        "Trainer(strategy=DDPStrategy(timeout={timedelta}))  # or the strategy that you use",
        interval_line="Trainer(callbacks=[ModelCheckpoint(every_n_train_steps={steps})])",
        background_lines=(
            "from lightning.pytorch.plugins import AsyncCheckpointIO",
            "Trainer(plugins=[AsyncCheckpointIO()])  # not for FSDP, DeepSpeed or ModelParallel",
        ),
    ),
    "transformers": FrameworkRules(
        r"/transformers/training_args\.py",
        1800.0,
        "TrainingArguments(..., ddp_timeout={seconds})",
        interval_line='TrainingArguments(..., save_strategy="steps", save_steps={steps})',
    ),
    "accelerate": FrameworkRules(
        r"/accelerate/state\.py",
        600.0,
        "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout={timedelta})])",
    ),
    "deepspeed": FrameworkRules(
        r"/deepspeed/comm/",
        600.0,
        "deepspeed.init_distributed(timeout={timedelta})",
        background_lines=(
            'ds_config["checkpoint"] = {"writer": {"type": "python", "decoupled": True}}',
        ),
    ),
}
"""One that is built on another comes before it."""
