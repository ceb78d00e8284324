"""Says how much memory snapshots may take, and what they keep in it.

A run, `pitstop plan` and `pitstop submit` all ask here. It imports no torch.
"""

from typing import NamedTuple

# The rest is for the page cache, and for what the job comes to need between two measurements.
_SHARE_OF_SPARE = 0.75
# A node holds two snapshots of its own, and as a holder two of another node's. With fewer, one
# would be overwritten while the next is still incomplete.
OWN = 2
WITH_COPIES = 4


class Usage(NamedTuple):
    """What a rank has measured, in bytes."""

    # What is free on its node, and what the scheduler has allocated there.
    free: float
    allocated: float
    # What its slots hold, what its processes hold, and how much more these need at their peak.
    slots: float
    private: float
    below_peak: float


def spare(ranks: list[Usage]) -> float:
    """The bytes of a node that its `ranks` leave at their peak. Full slots count as spare."""
    free = min(rank.free for rank in ranks) + sum(rank.slots for rank in ranks)
    allocated = ranks[0].allocated - sum(rank.private for rank in ranks)
    return min(free, allocated) - sum(rank.below_peak for rank in ranks)


def budget(gib: float | None, spare_bytes: float) -> float:
    """The bytes that a node's snapshots may take. `gib` is `launch.snapshot_gib`."""
    return max(0, _SHARE_OF_SPARE * spare_bytes) if gib is None else gib * 2**30


def spare_for(snapshot_bytes: float) -> float:
    """The spare bytes that give a budget of `snapshot_bytes`."""
    return snapshot_bytes / _SHARE_OF_SPARE


def copies_kept(budget_bytes: float, shard_bytes: float, is_holder: bool) -> int:
    """How many copies of its `shard_bytes` a node keeps: `WITH_COPIES`, `OWN` or none."""
    wanted = (WITH_COPIES, OWN) if is_holder else (OWN,)
    return next((copies for copies in wanted if copies * shard_bytes <= budget_bytes), 0)
