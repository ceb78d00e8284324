"""What a user might plug in through `_target_`."""

import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trainer import SplitPlan


class Ragged:
    """Sequences with 0 to 12 targets each."""

    vocab_size = 19

    def __init__(self, size, length=12):
        self.tokens = torch.randint(6, (size, length + 1)).cumsum(1) % self.vocab_size
        self.lengths = torch.randint(length + 1, (size,))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        targets = self.tokens[index, 1:].clone()
        targets[self.lengths[index] :] = -100
        return self.tokens[index, :-1], targets


def ragged(length=12):
    return Ragged(61, length), Ragged(17, length)


def one_token():
    """Whatever the router does, it sends a sample's tokens to one expert."""
    splits = ragged()
    for split in splits:
        split.tokens[:] = 3
        split.lengths[:] = 12
    return splits


class Points(TensorDataset):
    """Regression with noise from three generators, and on request values that are not finite."""

    def __init__(self, size=40, poisoned=(), poison="nan"):
        x = torch.randn(size, 4)
        x[list(poisoned)] = float(poison)
        super().__init__(x, x[:, :1].nan_to_num(0, 0) * 2)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * (torch.rand(()) + random.random() + np.random.rand()), y


def points(**options):
    return {"train": Points(**options), "val": Points(11)}


class Regressor(nn.Module):
    def __init__(
        self, hidden=8, batch_norm=False, dropout=0.0, spare=False, constant=None, frozen=False
    ):
        super().__init__()
        norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(
            nn.Linear(4, hidden), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(hidden, 1)
        )
        self.spare = nn.Linear(2, 2) if spare else None
        self.layers[0].bias.requires_grad_(not frozen)
        if constant is not None:
            nn.init.constant_(self.layers[0].weight, constant)

    def forward(self, x):
        return self.layers(x)


class Uncompilable(Regressor):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = torch.compiler.disable(layer.forward)


class Routed(Regressor):
    """Few samples reach `expert`, and none `spare`."""

    def __init__(self):
        super().__init__(spare=True)
        self.expert = nn.Linear(4, 1)

    def forward(self, x):
        routed = x[:, :1] > 1
        y = super().forward(x)
        return y + routed * self.expert(x) if routed.any() else y


class Counting(Regressor):
    """Has state that is neither a parameter nor a buffer."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) + 0.01 * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Trap(Regressor):
    """A batch with a marked sample leaves it in a state that makes every later loss infinite."""

    def __init__(self):
        super().__init__()
        self.register_buffer("worst", torch.zeros(()))

    def forward(self, x):
        y = super().forward(x.clamp(max=9)) + torch.where(self.worst > 100, torch.inf, 0)
        if self.training:
            self.worst.copy_(torch.maximum(self.worst, x.max()))
        return y


class Bigram(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens):
        return self.table(tokens)


def squared_error(outputs, targets, factor=1.0):
    return factor * (outputs - targets) ** 2


def mean_squared_error(outputs, targets):
    return F.mse_loss(outputs, targets)


def infinite_with_a_finite_gradient(outputs, targets):
    return F.mse_loss(outputs, targets, reduction="sum") + torch.inf


def finite_with_an_infinite_gradient(outputs, targets):
    return (outputs - outputs.detach()).sqrt().sum()


def with_token(token, url):
    return points()


REGRESSION = (
    "model._target_=testbed.user_code.Regressor",
    "data._target_=testbed.user_code.points",
    "task._target_=torch.nn.MSELoss",
    "train.global_batch=8",
)


class Scaled(nn.Module):
    """Its forward pass does something between the modules of its plan."""

    split_plan = SplitPlan(before=["stem"], blocks="blocks", columns=["up"], rows=["down"])

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 1)
        self.blocks = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))

    def forward(self, x):
        return self.blocks(2 * self.stem(x))


def half_a_mean(outputs, targets):
    return F.mse_loss(outputs, targets, reduction="sum") ** 0.5


class Alternating(Regressor):
    """Every other forward pass uses `spare`."""

    def __init__(self):
        super().__init__(spare=True)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + (self.spare(x[:, :2]).sum() if self.calls % 2 else 0)


class Awkward(nn.Module):
    """A block's output is changed in place, and only some weights wait for `initial_values`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 6), nn.ReLU(inplace=True), nn.Linear(6, 1))
        self._parameters["offset"] = nn.Parameter(torch.tensor([0.5, 1.5]))

    def forward(self, x):
        return self.layers(x.unflatten(1, (2, 2)) + self.offset).sum(1)

    def initial_values(self, name, block, generator):
        block.normal_(0, 0.2, generator=generator)


class Chain(nn.Module):
    """Its own buffer lies in no stage, and is infinite on purpose."""

    split_plan = SplitPlan(before=["stem"], blocks="blocks")

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 1)
        self.blocks = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        self.register_buffer("best", torch.tensor(torch.inf))

    def forward(self, x):
        return self.blocks(self.stem(x))


class Slowing(torch.optim.Optimizer):
    """Counts its steps in its groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["k"] * parameter.grad


class Flow(torch.utils.data.IterableDataset):
    """With `sizes`, each rank has a shard of its own."""

    def __init__(self, sizes):
        self.size = sizes[dist.get_rank()] if sizes else 23

    def __iter__(self):
        for _ in range(self.size):
            x = torch.randn(4) + self.size / 10
            yield x, 2 * x[:1]


def streams(sizes=None):
    return Flow(sizes), Flow(sizes)


class TwoHalves(nn.Module):
    """Its blocks take their width for granted, which only a cut shows."""

    split_plan = SplitPlan(
        before=["stem"], blocks="blocks", after=["head"], columns=["0"], rows=["3"]
    )

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), nn.Flatten(), nn.Linear(8, 4)
                )
                for _ in "ab"
            )
        )

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class Giant(nn.Module):
    """A language model of 30B parameters by default, which is built whole in host memory.

    Its weights are left uninitialised, so that their pages are never touched.
    """

    split_plan = SplitPlan(blocks="blocks", columns=["mlp.0"], rows=["mlp.2"])

    def __init__(self, vocab_size, width=7168, layers=73):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(GiantBlock(width) for _ in range(layers))
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class GiantBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        up, down = (nn.utils.skip_init(nn.Linear, *(width, 4 * width)[::way]) for way in (1, -1))
        self.mlp = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        return x + self.mlp(x)
