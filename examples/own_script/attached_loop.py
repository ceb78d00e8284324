"""A plain DDP loop that gets all of recovery from `attach`. It also runs under torchrun.

pitstop exec launch.nproc=2 -- python examples/own_script/attached_loop.py
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn

from trainer import attach

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--pause", type=float, default=0.05, help="seconds a step, to kill it in")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(1000, 8)
dataset = torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True).sin())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

run = attach(model=model, optimizer=optimizer, scheduler=scheduler)
for inputs, targets in run.batches(dataset, global_batch=48, steps=options.steps):
    loss = nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    run.log(loss=loss)
    time.sleep(options.pause)
dist.destroy_process_group()
