"""Finds silent corruption: ranks that hold the same weights must hold the same bits."""

from collections import Counter, defaultdict
from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

from trainer.distributed import devices
from trainer.distributed.shards import LocalShards
from trainer.distributed.world import World
from trainer.utils.errors import Corrupted

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ReplicaChecker:
    """Compares checksums of the weights among the ranks that hold the same shards."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._has_replicas = world.size > 1

    def compare(self, step: int, collect: Callable[[], dict[str, LocalShards]]) -> None:
        """Raises `Corrupted` on every rank if two replicas of the weights from `collect` differ.

        All ranks call it together. Once it has found that no ranks share weights, it does nothing.
        """
        if not self._has_replicas:
            return
        weights = collect()
        views = {
            (name, shard): view for name, held in weights.items() for shard, view in held.items()
        }
        device = self.world.device
        sums = [sum_of_bits(view).to(device) for view in views.values()]
        holding = (devices.arithmetic(device), list(views))
        values = torch.stack(sums).tolist() if sums else []
        table = self.world.gather_numbers([_digest(holding), _digest(values)])
        # The checksum of each rank, grouped by which shards the ranks hold.
        groups: dict[float, dict[int, float]] = defaultdict(dict)
        for rank, (held, checksum) in enumerate(table.tolist()):
            groups[held][rank] = checksum
        mismatch = next((group for group in groups.values() if len(set(group.values())) > 1), None)
        has_replicas, differ = self.world.all_reduce_max(
            [len(groups) < len(table), mismatch is not None]
        )
        self._has_replicas = bool(has_replicas)
        if differ:
            mismatch = self.world.broadcast_object(mismatch) or {}
            usual, votes = Counter(mismatch.values()).most_common(1)[0]
            if 2 * votes <= len(mismatch):  # No majority shows which ranks are wrong.
                raise Corrupted(step, list(mismatch), None)
            outliers = [rank for rank, checksum in mismatch.items() if checksum != usual]
            raise Corrupted(step, outliers, outliers[0])


def sum_of_bits(tensor: Tensor) -> Tensor:
    """Sums a tensor's bits as integers.

    That is exact in any order, and changes with any one bit.
    """
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    dtype = _INTEGERS[tensor.element_size()]
    return tensor.view(dtype).sum(dtype=dtype).long()


def _digest(value: object) -> int:
    """Hashes `value` to 52 bits, so that a float64 holds the result exactly."""
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 12
