"""Fits a curve from a script of your own. Run it either way:

python examples/python_api.py
torchrun --standalone --nproc-per-node 2 examples/python_api.py
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer


def wave(points):
    x = torch.linspace(-3, 3, points).unsqueeze(1)
    return TensorDataset(x, torch.sin(2 * x))


def network():
    return nn.Sequential(
        nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


if __name__ == "__main__":
    result = trainer.train(
        "train.steps=400",
        "optimizer.lr=1e-2",
        "log.every=100",
        *sys.argv[1:],
        model=network,
        data=(wave(2000), wave(201)),
        task=nn.MSELoss(),
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"mean squared error after step {result.step}: {result.metrics.get('val_loss')}")
