"""Lightning on two GPUs. It starts its own ranks, and resumes from its last checkpoint.

python with_lightning.py FOLDER
"""

import sys
from datetime import timedelta
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    """A linear model, with data that rank 0 prepares for all."""

    def __init__(self, data: Path):
        super().__init__()
        self.data = data
        self.net = torch.nn.Linear(16, 1)

    def prepare_data(self):
        if not self.data.exists():
            torch.save(torch.randn(32, 16), draft := self.data.with_suffix(".draft"))
            draft.replace(self.data)

    def train_dataloader(self):
        return DataLoader(torch.load(self.data), batch_size=8)

    def training_step(self, batch, _):
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(out: Path) -> None:
    out.mkdir(exist_ok=True)
    lightning.seed_everything(0)
    model = Model(out / "data.pt")
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=2,
        strategy=DDPStrategy(timeout=timedelta(minutes=10)),
        max_epochs=3,
        callbacks=[ModelCheckpoint(out, save_last=True)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(model.state_dict(), out / "model.pt")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
