"""Copies a rank's shards into reused host memory."""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.checkpoint.catalog import Holding
from trainer.checkpoint.shard_files import tensor_at
from trainer.distributed.shards import TensorShard, sharded_tensors

# Each shard starts at a multiple of this. The first such stretch is left free for a header.
ALIGNMENT = 64


class PlannedShard(NamedTuple):
    """A shard of the tensor `key`, and the byte at which it starts in a buffer."""

    key: str
    dtype: torch.dtype
    shard: TensorShard
    start: int


@dataclass(frozen=True)
class LocalSavePlan:
    """The shards that this rank stores, laid out in a buffer of `nbytes`."""

    shards: list[PlannedShard]
    # Their indices among all the shards that this rank holds.
    indices: list[int]
    nbytes: int


class FlatState:
    """This rank's state, flattened into a list of tensor shards and a dict of plain values."""

    def __init__(self, state: dict[str, Any]) -> None:
        tensors = sharded_tensors(state)
        self.values = {key: value for key, value in state.items() if key not in tensors}
        self.views = [view for shards in tensors.values() for view in shards.values()]
        self.signature = [
            (key, view.dtype, shard)
            for key, shards in tensors.items()
            for shard, view in shards.items()
        ]

    def narrow_to(self, buffer: "Buffer") -> None:
        """Keeps only the shards that `buffer` has a copy of, and takes them from there."""
        keys = {key for key, _, _ in self.signature}
        pairs = zip(buffer.plan.shards, buffer.tensors, strict=True)
        copied = [(planned, tensor) for planned, tensor in pairs if planned.key in keys]
        self.signature = [(key, dtype, shard) for (key, dtype, shard, _), _ in copied]
        self.views = [tensor for _, tensor in copied]

    def holdings(self, rank: int) -> list[Holding]:
        """Its shards as those of `rank` in a catalog."""
        keys = defaultdict(list)
        for key, dtype, shard in self.signature:
            keys[dtype, shard].append(key)
        return [
            Holding(tuple(alike), str(dtype).removeprefix("torch."), shard, rank)
            for (dtype, shard), alike in keys.items()
        ]

    def plan(self, chosen: Container[tuple[str, TensorShard]] | None = None) -> LocalSavePlan:
        """Lays out the `chosen` shards, or all, in one buffer."""
        shards = []
        indices = []
        start = ALIGNMENT
        for index, (key, dtype, shard) in enumerate(self.signature):
            if chosen is None or (key, shard) in chosen:
                shards.append(PlannedShard(key, dtype, shard, start))
                indices.append(index)
                start += -(-shard.numel * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return LocalSavePlan(shards, indices, start)


class Buffer:
    """Host memory for the shards of one plan: private, or mapped from the file `descriptor`."""

    def __init__(self, plan: LocalSavePlan, pin: bool, descriptor: int = -1) -> None:
        self.plan = plan
        flags = mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED
        # Faulting all pages in at once is several times as fast as one by one.
        memory = mmap.mmap(descriptor, plan.nbytes, flags | getattr(mmap, "MAP_POPULATE", 0))
        self.tensors = [
            tensor_at(memory, planned.start, planned.shard.size, planned.dtype)
            for planned in plan.shards
        ]
        self.memory = memoryview(memory)
        self._whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._pinned = pin and _pin(memory, self._whole)
        # Copies from the GPU are then several times slower.
        self.pinning_failed = pin and not self._pinned

    def fill(self, flat: FlatState) -> None:
        """Copies the plan's shards out of `flat`, and waits until they have arrived."""
        sources: list[Tensor] = [flat.views[index] for index in self.plan.indices]
        for target, source in zip(self.tensors, sources, strict=True):
            target.copy_(source, non_blocking=self._pinned)
        if self._pinned:
            torch.cuda.current_stream().synchronize()

    def __del__(self) -> None:
        if getattr(self, "_pinned", False):
            torch.cuda.cudart().cudaHostUnregister(self._whole.data_ptr())


def _pin(memory: mmap.mmap, whole: Tensor) -> bool:
    """Page-locks `memory`, which `whole` covers. False if CUDA refuses."""
    # A loader's fork may not share pages that the GPU writes to.
    memory.madvise(mmap.MADV_DONTFORK)
    runtime = torch.cuda.cudart()
    if runtime.cudaHostRegister(whole.data_ptr(), whole.nbytes, 0) == runtime.cudaError.success:
        return True
    with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next kernel.
        torch.ones(1, device="cuda")
    return False
