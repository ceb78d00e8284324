"""The degrees of parallelism, and the grid of ranks that they form.

It imports no torch, so that a launcher or the planner can ask about ranks that do not exist yet.
"""

import math
from dataclasses import dataclass

from trainer.config.schema.strategy import StrategyConfig


@dataclass(frozen=True)
class ParallelDims:
    """Knows every degree of a layout, and which ranks belong together along each axis."""

    world_size: int
    tp: int = 1
    pp: int = 1
    # Full copies of the model under HSDP.
    replicas: int = 1
    # Each of these groups is formed from neighbours along the axis over which FSDP shards.
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, strategy: StrategyConfig, world_size: int) -> "ParallelDims":
        """The degrees that `strategy` names. One that it lacks, or leaves open, is 1."""
        keys = ("tp", "pp", "replicas", "cp", "ep")
        degrees = (getattr(strategy, key, None) or 1 for key in keys)
        return cls(world_size, *degrees)

    @property
    def dp(self) -> int:
        """The data-parallel degree: among how many ranks a batch is divided."""
        return self.world_size // (self.tp * self.pp * self.cp)

    @property
    def shards(self) -> int:
        """Over how many ranks FSDP or ZeRO shards one replica."""
        return self.world_size // (self.tp * self.pp * self.replicas)

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The grid's axes, outermost first. `tp` is last, which keeps its groups inside a node."""
        return {"pp": self.pp, "replica": self.replicas, "shard": self.shards, "tp": self.tp}

    def coordinates(self, rank: int) -> dict[str, int]:
        """Where `rank` lies along each axis of the grid."""
        found = {}
        for axis, size in reversed(self.mesh_shape.items()):
            rank, found[axis] = divmod(rank, size)
        return found

    def dp_rank(self, rank: int) -> int:
        """Which of the `dp` parts of a batch `rank` gets."""
        return rank // (self.tp * self.cp) % self.dp

    def position(self, axis: str, rank: int) -> tuple[int, int]:
        """Where `rank` lies along an axis, and that axis's length.

        Beside the grid's axes there are `cp`, `ep`, and `expert_shard`, which is what `ep` leaves
        of `shard`.
        """
        place = self.coordinates(rank)
        shard = place["shard"]
        parts = {
            "cp": (shard % self.cp, self.cp),
            "ep": (shard % self.ep, self.ep),
            "expert_shard": (shard // self.ep, self.shards // self.ep),
        }
        return parts.get(axis) or (place[axis], self.mesh_shape[axis])

    def context_groups(self) -> list[list[int]]:
        """Divides all ranks into the groups that share their sequences."""
        starts = range(0, self.shards, self.cp)
        return [
            ranks[start : start + self.cp] for ranks in self.groups("shard") for start in starts
        ]

    def groups(self, *axes: str) -> list[list[int]]:
        """Divides all ranks into the groups whose members differ only along `axes`."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world_size):
            others = (index for axis, index in self.coordinates(rank).items() if axis not in axes)
            groups.setdefault(tuple(others), []).append(rank)
        return list(groups.values())

    def pipeline_ends(self) -> list[list[int]]:
        """The first and the last rank of each pipeline, which may share a tied weight."""
        return [sorted({ranks[0], ranks[-1]}) for ranks in self.groups("pp")]

    def equal_micro_batches(self, global_batch: int, largest: int) -> tuple[int, int]:
        """The size and the number of a rank's micro-batches. The number is a multiple of `pp`."""
        local_batch = math.ceil(global_batch / self.dp)
        count = self.pp * math.ceil(local_batch / (largest * self.pp))
        return math.ceil(local_batch / count), count
