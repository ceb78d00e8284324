"""A model, a data set and a loss that know nothing of Pitstop. Run from this folder:

pitstop train --config-dir configs experiment=spirals launch.nproc=2
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self, hidden: int, arms: int):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, arms),
        )

    def forward(self, points):
        return self.layers(points)


def spirals(points: int, arms: int):
    """Returns (train, val). Pitstop seeds torch first, so every rank draws the same points."""
    arm = torch.randint(arms, (points,))
    radius = 0.3 + 2.7 * torch.rand(points)
    angle = 2 * math.pi * arm / arms + 1.5 * radius + 0.15 * torch.randn(points)
    xy = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    cut = points * 9 // 10
    return TensorDataset(xy[:cut], arm[:cut]), TensorDataset(xy[cut:], arm[cut:])


class FocalLoss:
    """A loss is a sum and a count. Pitstop divides one by the other over all ranks."""

    def __init__(self, gamma: float):
        self.gamma = gamma

    def count(self, targets):
        return len(targets)

    def loss(self, outputs, targets):
        surprise = F.cross_entropy(outputs, targets, reduction="none")
        return ((1 - (-surprise).exp()) ** self.gamma * surprise).sum()

    def correct(self, outputs, targets):
        return (outputs.argmax(dim=1) == targets).sum()
