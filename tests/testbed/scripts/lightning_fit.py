"""Lightning, with a rate that goes by a mean over the whole epoch."""

import os

import lightning
import mishaps
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

lightning.seed_everything(0)


class Augmented(torch.utils.data.Dataset):
    rows = torch.randn(76, 7)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(7), self.rows[index].sum(0, keepdim=True)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 9), nn.Dropout(0.2), nn.Tanh(), nn.Linear(9, 1))
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, index):
        if index % 2:
            mishaps.before_step(self.global_step)
        outputs = self.net(batch[0])
        loss = nn.functional.mse_loss(outputs, batch[1])
        self.error(outputs, batch[1])
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def on_train_epoch_end(self):
        both = self.error.compute() + self.trainer.callback_metrics["train_loss_epoch"]
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 1 - round(both.item(), 2) / 30
        self.error.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


ranks, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
module = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=local,
    num_nodes=ranks // local,
    strategy="ddp" if ranks > 1 else "auto",
    max_steps=26,
    accumulate_grad_batches=2,
    val_check_interval=7,
    log_every_n_steps=3,
    callbacks=[lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=99)],
    default_root_dir=mishaps.FOLDER,
    enable_progress_bar=False,
    enable_model_summary=False,
    logger=False,
)
if mishaps.ATTACHES:
    from trainer import attach

    attach(trainer)
loader = DataLoader(Augmented(), batch_size=2 if ranks > 1 else 4, shuffle=True)
trainer.fit(module, loader, DataLoader(Augmented(), batch_size=38))
stopping = trainer.early_stopping_callback
mishaps.keep(module.state_dict(), best=stopping.best_score, waited=stopping.wait_count)
