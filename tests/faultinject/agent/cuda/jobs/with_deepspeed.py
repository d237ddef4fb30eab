"""Each stage of DeepSpeed's ZeRO, with a torch optimizer. Takes a folder for checkpoints."""

import sys

import deepspeed
import torch

deepspeed.init_distributed()
for stage in (1, 2, 3):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 1))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096},
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(4):
        batch = torch.randn(4, 16, device=engine.device, dtype=torch.bfloat16)
        engine.backward(engine(batch).square().mean())
        engine.step()
    engine.save_checkpoint(f"{sys.argv[-1]}/{stage}")
    engine.load_checkpoint(f"{sys.argv[-1]}/{stage}")
    print(f"stage {stage} trained on {torch.distributed.get_backend()}, {engine.device}")
torch.distributed.destroy_process_group()
