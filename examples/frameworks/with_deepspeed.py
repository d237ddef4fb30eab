"""DeepSpeed's ZeRO-2 on GPUs. It resumes from the checkpoint that the file `latest` names.

torchrun --nproc-per-node=2 with_deepspeed.py FOLDER
deepspeed with_deepspeed.py FOLDER
"""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

STEPS, SAVE_EVERY = 6, 2
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    # The default bucket has 500 million elements, which fake GPUs would take from the host.
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096},
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "bf16": {"enabled": True},
}


def train(out: Path) -> None:
    deepspeed.init_distributed("nccl")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
    data = torch.randn(STEPS, dist.get_world_size(), 8, 16)[:, dist.get_rank()]
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=CONFIG
    )
    engine.load_checkpoint(out)
    for batch in data[engine.global_steps :].to(engine.device, torch.bfloat16):
        engine.backward(engine(batch).square().mean())
        engine.step()
        if engine.global_steps % SAVE_EVERY == 0:
            engine.save_checkpoint(out)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), out / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[-1]))  # The deepspeed launcher puts --local_rank first.
