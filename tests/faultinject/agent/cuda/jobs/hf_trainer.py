"""Hugging Face Trainer in bf16. Rank 1 hangs at step 5."""

import tempfile

import torch
import transformers
from common import TIMEOUT, hang_if, say


class Progress(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        hang_if(1, state.global_step == 5)

    def on_log(self, args, state, control, **_):
        say(f"logged {state.global_step}")


with tempfile.TemporaryDirectory() as out:
    args = transformers.TrainingArguments(
        out,
        max_steps=8,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        bf16=True,
        disable_tqdm=True,
        ddp_timeout=int(TIMEOUT.total_seconds()),
    )
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 16))]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[Progress()]).train()
say(f"done on {torch.distributed.get_backend()}, {model.device.type}")
torch.distributed.destroy_process_group()
