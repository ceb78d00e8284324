"""The scripts of attach.py: a DDP loop, transformers' Trainer and Lightning, on the same small GPT.

Each runs `attached`, with its own `checkpoints`, or plainly. Ranks append their steps to a file.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

kind, mode, text, folder = sys.argv[1:3] + [Path(word) for word in sys.argv[3:]]
STEPS, BATCH, CONTEXT, WIDTH, SAVE_EVERY = 1_000_000, 12, 64, 128, 20
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
tokens = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).long() % 128
dataset = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
steps_file = os.open(folder / "steps.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(step: int) -> None:
    row = {"step": step, "time": time.time(), "rank": rank, "pid": os.getpid()}
    os.write(steps_file, f"{json.dumps(row)}\n".encode())


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, rows: torch.Tensor) -> dict:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.blocks(self.embedding(rows[:, :-1]) + self.positions, mask, is_causal=True)
        return {"loss": functional.cross_entropy(self.head(hidden).mT, rows[:, 1:])}


torch.manual_seed(0)
if mode == "attached":
    from trainer import attach

if kind == "loop":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def train_on(rows: torch.Tensor) -> torch.Tensor:
        loss = model(rows)["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    if mode == "attached":
        run = attach(model=model, optimizer=optimizer)
        for rows in run.batches(dataset, BATCH, STEPS):
            run.log(loss=train_on(rows))
            record(run.step + 1)
    file = folder / "state.pt"
    start = 0
    if file.exists():
        start, weights, moments = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(start + 1, STEPS):
        chosen = torch.randint(
            len(dataset), (BATCH,), generator=torch.Generator().manual_seed(step)
        )
        train_on(dataset[chosen[rank::ranks]])
        record(step)
        if mode == "checkpoints" and not rank and step % SAVE_EVERY == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "new.pt")
            (folder / "new.pt").replace(file)

if kind == "Trainer":
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Recorder(TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            record(state.global_step)

    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // ranks,
        max_steps=STEPS,
        save_strategy="steps" if mode == "checkpoints" else "no",
        save_steps=SAVE_EVERY,
        save_total_limit=2,
        logging_steps=10,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        GPT(), settings, lambda rows: {"rows": torch.stack(rows)}, dataset, callbacks=[Recorder()]
    )
    if mode == "attached":
        attach(trainer)
    whole = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=os.path.getmtime)
    trainer.train(str(whole[-1].parent) if whole else None)

if kind == "Lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = GPT()

        def training_step(self, rows: torch.Tensor) -> torch.Tensor:
            self.log("loss", loss := self.model(rows)["loss"])
            return loss

        def on_train_batch_end(self, *_) -> None:
            record(self.global_step)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 1e-3)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY)
    fitter = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp",
        max_steps=STEPS,
        callbacks=[saver] * (mode == "checkpoints"),
        enable_checkpointing=mode == "checkpoints",
        enable_progress_bar=False,
        logger=False,
    )
    if mode == "attached":
        attach(fitter)
    saved = max(folder.glob("*.ckpt"), key=os.path.getmtime, default=None)
    loader = torch.utils.data.DataLoader(dataset, BATCH // ranks, shuffle=True)
    fitter.fit(Module(), loader, ckpt_path=saved)
