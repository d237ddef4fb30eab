"""Lightning in mixed precision, which starts its own ranks. Takes a folder for checkpoints."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.BatchNorm1d(8))

    def training_step(self, batch, _):
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_epoch_end(self):
        print(f"trained on {torch.distributed.get_backend()}, {self.device}", flush=True)


trainer = lightning.Trainer(
    accelerator="gpu",
    precision="16-mixed",
    sync_batchnorm=True,
    gradient_clip_val=1.0,
    max_epochs=3,
    default_root_dir=sys.argv[1],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(64, 16)), 8, pin_memory=True))
