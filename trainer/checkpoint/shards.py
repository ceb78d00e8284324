"""A rank's pieces of a tensor, and the DCP planners that write and read them in place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

Corner = tuple[int, ...]


@dataclass(frozen=True)
class Pieces:
    """Views of live memory, by where each starts in a tensor of `shape`."""

    shape: torch.Size
    views: dict[Corner, Tensor]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Pieces":
        return cls(tensor.shape, {(0,) * tensor.ndim: tensor.detach()})


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor of `shape`."""

    shape: torch.Size
    corner: Corner
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: torch.Size) -> "Box":
        return cls(shape, (0,) * len(shape), tuple(shape))

    def chunk(self, dim: int, index: int, count: int) -> "Box":
        """As `torch.chunk` cuts: the last chunks may be short or empty."""
        step = -(-self.size[dim] // count)
        start, stop = (min(self.size[dim], edge * step) for edge in (index, index + 1))
        corner, size = list(self.corner), list(self.size)
        corner[dim], size[dim] = corner[dim] + start, stop - start
        return Box(self.shape, tuple(corner), tuple(size))

    def pieces(self, values: Tensor, start: int = 0) -> Pieces:
        """`values` fill this box, or, if flat, its elements from `start` on."""
        if not values.numel():
            return Pieces(self.shape, {})
        found = [((0,) * values.ndim, values)] if values.shape == self.size else None
        views = {
            tuple(a + b for a, b in zip(self.corner, corner, strict=True)): view.detach()
            for corner, view in found or _rectangles(values, start, self.size)
        }
        return Pieces(self.shape, views)


def _rectangles(flat: Tensor, start: int, size: tuple[int, ...]) -> Iterator[tuple[Corner, Tensor]]:
    """A flat range is the end of one row, whole rows, and the start of another; and so inwards."""
    if not size:
        yield (), flat.view(())
        return
    row = math.prod(size[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within or len(flat) < row:
            used = min(len(flat), row - within)
            for corner, view in _rectangles(flat[:used], within, size[1:]):
                yield (index, *corner), view.unsqueeze(0)
        else:
            used = len(flat) // row * row
            yield (index, *[0] * len(size[1:])), flat[:used].view(-1, *size[1:])
        flat, start = flat[used:], start + used


def as_pieces(state: dict[str, Any]) -> dict[str, Pieces]:
    """The tensors of `state`, without its plain values."""
    wrapped = {k: Pieces.whole(v) if isinstance(v, Tensor) else v for k, v in state.items()}
    return {key: value for key, value in wrapped.items() if isinstance(value, Pieces)}


def _chunk(corner: Corner, view: Tensor) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(corner), view.shape)


class SavePlanner(dcp.DefaultSavePlanner):
    """Of a piece that several ranks hold, DCP's global plan has one of them write it."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, corner),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    _chunk(corner, view), TensorProperties(view.dtype), pieces.shape
                ),
            )
            for key, pieces in self.state_dict.items()
            for corner, view in pieces.views.items()
        ]
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].views[tuple(index.offset or ())]


class LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict: Any, metadata: Any = None, *_: Any, **__: Any) -> None:
        self.state_dict, self._stored = state_dict, metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for key, pieces in self.state_dict.items():
            chunks = [_chunk(corner, view) for corner, view in pieces.views.items()]
            items += create_read_items_for_chunk_list(key, self._stored[key], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].views[tuple(index.offset or ())]
