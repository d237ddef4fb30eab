"""Lightning's DDP, with a download on rank 0 and a checkpoint after each epoch."""

import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def prepare_data(self):
        time.sleep(1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2)


if __name__ == "__main__":
    lightning.Trainer(
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ModelCheckpoint(sys.argv[1])],
    ).fit(Model())
