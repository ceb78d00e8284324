"""Describes which part of a tensor a rank holds or a file stores."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distributed.parallel_dims import ParallelDims

Index = tuple[int, ...]


class TensorShard(NamedTuple):
    """A rectangular part of a tensor. Strategies, snapshots and checkpoints all use this type."""

    # The shape of the whole tensor.
    shape: Index
    # Where the shard starts, and its length, along each dimension.
    offset: Index
    size: Index

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "TensorShard":
        """The shard that covers all of a tensor of `shape`."""
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        """The number of its elements."""
        return math.prod(self.size)

    def chunk(self, dim: int, index: int, count: int) -> "TensorShard":
        """One of `count` parts, as `torch.chunk` cuts them. The last may be short or empty."""
        step = -(-self.size[dim] // count)
        start = min(self.size[dim], index * step)
        stop = min(self.size[dim], start + step)
        offset = list(self.offset)
        size = list(self.size)
        offset[dim] += start
        size[dim] = stop - start
        return TensorShard(self.shape, tuple(offset), tuple(size))

    def intersect(self, other: "TensorShard") -> "TensorShard | None":
        """The part that both shards cover, or None if there is none."""
        if self == other:  # Also if they have no elements.
            return self
        offset = tuple(map(max, self.offset, other.offset))
        ends = map(min, self._end, other._end)
        size = tuple(end - start for start, end in zip(offset, ends, strict=True))
        return TensorShard(self.shape, offset, size) if min(size) > 0 else None

    def slices(self, within: "TensorShard | None" = None) -> tuple[slice, ...]:
        """The index that picks this shard out of the whole tensor, or out of a larger shard."""
        origin = within.offset if within else (0,) * len(self.offset)
        return tuple(
            slice(start - first, start - first + length)
            for start, length, first in zip(self.offset, self.size, origin, strict=True)
        )

    def holding(self, values: Tensor, start: int = 0) -> "LocalShards":
        """Pairs this shard with its `values`. Flat ones may cover only a range, from `start` on."""
        if not values.numel():
            return LocalShards()
        if values.shape == self.size:
            return LocalShards({self: values.detach()})
        shards = LocalShards()
        for inner, view in _rectangles(values.detach(), start, self.size):
            offset = tuple(a + b for a, b in zip(self.offset, inner, strict=True))
            shards[TensorShard(self.shape, offset, tuple(view.shape))] = view
        return shards

    @property
    def _end(self) -> Index:
        return tuple(a + b for a, b in zip(self.offset, self.size, strict=True))


class LocalShards(dict[TensorShard, Tensor]):
    """The shards of one tensor that this rank holds, each with a view of its live memory."""

    @classmethod
    def whole(cls, tensor: Tensor) -> "LocalShards":
        """Wraps a tensor that this rank holds in full as a single shard."""
        return cls({TensorShard.whole(tensor.shape): tensor.detach()})


class Sharding(NamedTuple):
    """How a tensor is cut: one after the other, each `(dim, axis)` along that axis of the ranks."""

    shape: Index
    cuts: tuple[tuple[int, str], ...] = ()

    def shard(self, dims: ParallelDims, rank: int) -> TensorShard:
        """The part that `rank` holds."""
        shard = TensorShard.whole(self.shape)
        for dim, axis in self.cuts:
            shard = shard.chunk(dim, *dims.position(axis, rank))
        return shard


def sharded_tensors(state: dict[str, Any]) -> dict[str, LocalShards]:
    """The tensors of `state` as shards, without its plain values."""
    return {
        key: LocalShards.whole(value) if isinstance(value, Tensor) else value
        for key, value in state.items()
        if isinstance(value, Tensor | LocalShards)
    }


def gather_whole(
    held: LocalShards | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The whole tensor on the CPU, from the shards of all ranks. All ranks call it together."""
    whole = torch.empty(tuple(shape), dtype=dtype, device=device)
    numbers = torch.view_as_real(whole) if whole.is_complex() else whole
    # Where shards overlap they are equal, so the largest value is the right one everywhere.
    numbers.fill_(-math.inf if numbers.is_floating_point() else torch.iinfo(dtype).min)
    for shard, view in (held or {}).items():
        whole[shard.slices()] = view
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return whole.cpu()


def _rectangles(flat: Tensor, start: int, size: Index) -> Iterator[tuple[Index, Tensor]]:
    """Splits a flat range of a tensor of `size` into rectangles, each an offset and a view.

    Such a range is the end of one row, whole rows, and the start of another. The partial rows are
    split in the same way.
    """
    if not size:
        yield (), flat.view(())
        return
    row = math.prod(size[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within or len(flat) < row:
            used = min(len(flat), row - within)
            for offset, view in _rectangles(flat[:used], within, size[1:]):
                yield (index, *offset), view.unsqueeze(0)
        else:
            used = len(flat) // row * row
            yield (index, *(0 for _ in size[1:])), flat[:used].view(-1, *size[1:])
        flat = flat[used:]
        start += used
