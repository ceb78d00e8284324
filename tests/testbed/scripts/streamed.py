"""Reads a stream in the way that its first argument names, and notes each step's samples."""

import json
import os
import sys
import time

import mishaps
import torch
import torch.distributed as dist
from testbed import iterables
from torch.utils.data import DataLoader

from trainer import attach

way, steps = sys.argv[1], int(sys.argv[2])
shift = int(os.environ.get("SHIFT", 0))
model = torch.nn.Linear(1, 1)
torch.manual_seed(0)


class Shifted(iterables.Stateful):
    def __iter__(self):
        time.sleep(0.5 * shift)  # So the supervisor hears a heartbeat before the refusal.
        return ({"x": x, "labels": number + shift} for x, number in super().__iter__())


def note(step, targets):
    mishaps.before_step(step)
    with (mishaps.FOLDER / f"rank{os.environ['RANK']}").open("a") as file:
        print(json.dumps(targets.flatten().tolist()), file=file)


if way == "batches":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    run = attach(model=model)
    shards, shared = iterables.Continuing(60, sharded=True), iterables.Stateful()
    for dataset, last in ((shards, 2), (shared, 9), (shards, steps)):
        for inputs, targets in run.batches(dataset, 10, last):
            note(run.step, targets)
            model(inputs).sum().backward()
elif way in ("epochs", "epochs_left"):
    run = attach(model=model)
    for epoch in range(run.step // 3 if way == "epochs_left" else 0, 3):
        for _, targets in run.batches(iterables.Plain(), 2, min(steps, 3 * epoch + 3)):
            note(run.step, targets)
        if steps <= 3 * epoch + 3:
            break
elif way == "zip":
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(torch.arange(12.0), 4, shuffle=True)
    run = attach(model=model, loader=loader)
    for epoch in range(run.step // len(loader), steps // len(loader)):
        for step, batch in zip(run.steps((epoch + 1) * len(loader)), loader, strict=False):
            note(step, batch + torch.rand(()))
elif way == "transformers":
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            note(trainer.state.global_step, labels)
            return {"loss": super().forward(x).sum()}

    settings = transformers.TrainingArguments(
        mishaps.FOLDER,
        per_device_train_batch_size=2,
        max_steps=steps,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(1, 1), settings, train_dataset=Shifted())
    attach(trainer)
    trainer.train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            note(self.global_step, batch["labels"])
            return self.net(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.net = model
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet)
    attach(trainer)
    trainer.fit(module, DataLoader(Shifted(), 2))
