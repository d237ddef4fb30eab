"""Transformers' Trainer on GPUs. It resumes from the last checkpoint that every rank finished.

torchrun --nproc-per-node=2 with_trainer.py FOLDER
"""

import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import transformers


class MarkComplete(transformers.TrainerCallback):
    """A checkpoint's folder exists from its first file on, so its name proves nothing."""

    def on_save(self, args, state, control, **_):
        # One mark after a barrier would not do: an NCCL barrier also returns when it is aborted.
        Path(args.output_dir, f"checkpoint-{state.global_step}", f"done-{dist.get_rank()}").touch()


def last_complete(out: Path) -> str | None:
    marks = Counter(str(mark.parent) for mark in out.glob("checkpoint-*/done-*"))
    folders = [folder for folder, count in marks.items() if count == dist.get_world_size()]
    return max(folders, key=lambda folder: int(folder.rpartition("-")[2]), default=None)


def load_data() -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": row} for row in torch.randint(64, (96, 16))]


def train(out: Path) -> None:
    args = transformers.TrainingArguments(
        str(out),
        max_steps=6,
        save_steps=2,
        bf16=True,
        ddp_backend="nccl",
        ddp_timeout=600,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    with args.main_process_first():
        data = load_data()
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[MarkComplete()])
    trainer.train(resume_from_checkpoint=last_complete(out))
    trainer.save_model()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
