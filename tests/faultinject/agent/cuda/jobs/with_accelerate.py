"""An Accelerate loop that saves and loads its state. Takes a folder for that."""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(mixed_precision="fp16")
model = torch.nn.Linear(16, 1)
loader = DataLoader(TensorDataset(torch.randn(64, 16)), 8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for (batch,) in loader:
    loss = model(batch).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.gather(loss.detach()[None]).mean().item()
accelerator.save_state(sys.argv[1])
accelerator.wait_for_everyone()
accelerator.load_state(sys.argv[1])
print(f"trained on {torch.distributed.get_backend()}, {accelerator.device}")
accelerator.end_training()
