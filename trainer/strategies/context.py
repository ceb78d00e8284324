"""Context parallelism: each rank of a group computes one sequence shard of the same micro-batch.

The samples are joined into one sequence of documents. Only attention mixes positions, and it trades
the sequence shards for heads in `trainer.models.attention`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer.data import IGNORE
from trainer.data.batching.boundaries import Boundaries
from trainer.data.batching.loader import MicroBatch
from trainer.strategies import StrategyInputs
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed


class ContextSplit:
    """Shards micro-batches by sequence. Only the default task can score a shard by itself."""

    def __init__(self, setup: StrategyInputs, group: Any) -> None:
        _require_a_plain_task(setup)
        self.group = group
        self.index, self.ranks = setup.dims.position("cp", setup.world.rank)
        # Sequence parallelism cuts a sequence shard once more.
        self.multiple = self.ranks * setup.dims.tp
        self.cuts_targets = setup.task.is_default

    def __call__(self, micro: MicroBatch) -> MicroBatch:
        rows, time = micro.inputs.shape
        whole = micro.boundaries or Boundaries.of(np.full(rows, time), rows, time)
        # Tokens that fill the last sequence shard up are a document of their own, without targets.
        idle = -rows * time % self.multiple
        lengths = [*whole.lengths, idle] if idle else whole.lengths

        def shard(tensor: Tensor, filler: int = 0) -> Tensor:
            filled = F.pad(tensor.reshape(1, -1), (0, idle), value=filler)
            return filled.chunk(self.ranks, dim=1)[self.index].clone()

        offsets = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        longest = max(whole.longest, self.multiple)
        positions = shard(whole.positions)
        equal_rows = None if micro.boundaries else (rows, time)
        cut = replace(
            micro,
            inputs=shard(micro.inputs),
            boundaries=Boundaries(lengths, offsets, positions, longest, self.group, equal_rows),
            seed=derive_seed(micro.seed, "stretch", self.index),
            padded_length=micro.padded_length and micro.padded_length // self.ranks,
        )
        mask = non_padding_mask(micro)
        if not self.cuts_targets:
            return replace(cut, full_shape=(rows, time), non_padding_mask=shard(mask))
        targets = micro.targets.view_as(mask).masked_fill(~mask, IGNORE)
        return replace(cut, targets=shard(targets, IGNORE), padded=0)


def non_padding_mask(micro: MicroBatch) -> Tensor:
    """Marks the tokens of the rows that a pipeline has not added as padding."""
    mask = torch.ones_like(micro.inputs, dtype=torch.bool)
    if micro.padded:
        mask[micro.samples :] = False
    return mask


def joined(outputs: Tensor, micro: MicroBatch) -> Tensor:
    """All-gathers the outputs of the sequence shards, so every CP rank computes the same loss."""
    assert micro.full_shape and micro.boundaries
    rows, time = micro.full_shape
    return _Gather.apply(outputs[0], micro.boundaries.group)[: rows * time].unflatten(
        0, micro.full_shape
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Any) -> Tensor:
        """Joins all ranks' sequence shards."""
        ctx.group = group
        whole = shard.new_empty(group.size() * len(shard), *shard.shape[1:])
        dist.all_gather(list(whole.chunk(group.size())), shard.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """Every rank has the same gradient, and keeps that of its own sequence shard."""
        return gradients[0].chunk(ctx.group.size())[ctx.group.rank()], None


def _require_a_plain_task(setup: StrategyInputs) -> None:
    task = setup.task
    is_tokens = isinstance(setup.example, Tensor) and setup.example.ndim == 2
    obstacles = {
        f"the task {task.name}, which calls the model itself": task.calls_the_model,
        "task.whole_batch": task.whole_batch,
        "samples that are more than one row of tokens": not is_tokens,
    }
    if obstacle := next((what for what, present in obstacles.items() if present), None):
        raise InputError(
            f"strategy.cp={setup.dims.cp} does not go with {obstacle}; use strategy.cp=1"
        )
