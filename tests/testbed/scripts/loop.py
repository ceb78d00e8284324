"""A hand-written loop: `python loop.py ddp|fsdp [noisy] [cuda]`."""

import os
import random
import sys

import mishaps
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainer import attach

is_noisy = "noisy" in sys.argv
device = torch.device("cuda" if "cuda" in sys.argv else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


class Augmented(torch.utils.data.Dataset):
    rows = torch.randn(50, 7, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = 0.1 * (torch.randn(7) + random.random() + np.random.rand())
        return self.rows[index] + noise, self.rows[index].sum(0, keepdim=True)


torch.manual_seed(0)
middle = [nn.BatchNorm1d(9), nn.Dropout(0.2)] if is_noisy else []
model = nn.Sequential(nn.Linear(7, 9), *middle, nn.Tanh(), nn.Linear(9, 1)).to(device)
if "fsdp" in sys.argv:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 14, 22], gamma=0.7)
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(dist.get_rank())

run = attach(model=model, optimizer=optimizer, scheduler=scheduler)
for inputs, targets in run.batches(Augmented(), global_batch=12, steps=26):
    mishaps.before_step(run.step)
    jitter = 1 + is_noisy * 0.1 * (random.gauss() + np.random.randn())
    loss = nn.functional.mse_loss(model(inputs.to(device) * jitter), targets.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    run.log(loss=loss)
mishaps.keep(getattr(model, "module", model).state_dict())
dist.destroy_process_group()
