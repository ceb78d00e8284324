"""Makes process groups with few world-wide calls, and exchanges tensors within one."""

from typing import Any

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor


def split_world(rows: list[list[int]]) -> Any:
    """Makes a group of each row of ranks, and gives this rank's. All ranks call it together.

    Under NCCL, each `new_group` is a split of the world's communicator, in which every rank takes
    part. One `split_group` makes all the rows at once.
    """
    world: Any = dist.group.WORLD
    if len(rows[0]) == world.size():
        return world
    if world.bound_device_id is None:
        subgroup, _ = dist.new_subgroups_by_enumeration(rows)
        return subgroup
    # torch names a split by the count of groups on each rank, so no rank may be left without one.
    others = sorted(set(range(world.size())).difference(*rows))
    group = dist.split_group(split_ranks=[*rows, others] if others else rows)
    return None if world.rank() in others else group


def all_to_all(
    x: Tensor, group: Any, received: list[int] | None = None, sent: list[int] | None = None
) -> Tensor:
    """Sends each rank some rows of `x`, by default equally many. It has a gradient."""
    return functional.all_to_all_single(x, received, sent, group)
