"""A model of your own under every engine. Run from this folder, with any strategy:

pitstop parity --config-dir configs experiment=mixer launch.nproc=2 strategy=fsdp strategy.tp=2
pitstop train --config-dir configs experiment=mixer launch.nproc=2 strategy=deepspeed strategy.pp=2
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer import SplitPlan


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Mixer(nn.Module):
    # FSDP and ZeRO need none of this. Pipelines need the first line, tensor parallelism the second.
    split_plan = SplitPlan(
        before=["stem"], blocks="blocks", after=["head"],
        columns=["mlp.0"], rows=["mlp.2"],
    )  # fmt: skip

    def __init__(self, width: int, depth: int):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 8)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))

    def initial_values(self, name, block, generator):
        """Optional. With it, each rank generates its own share, and none builds the whole model."""
        if name.endswith("norm.weight"):
            block.fill_(1)
        else:
            block.normal_(0, 0.05, generator=generator)


def largest_of_eight(size: int):
    numbers = torch.randn(size, 8)
    splits = numbers.split([size - 200, 200])
    return tuple(TensorDataset(split, split.abs().argmax(dim=1)) for split in splits)
