"""Decides which rank stores each shard that several ranks hold."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.catalog import Catalog, Holding
from trainer.checkpoint.format import checksum, dtype_named
from trainer.checkpoint.staging import FlatState, LocalSavePlan
from trainer.distributed.shards import TensorShard
from trainer.distributed.world import World

# Equal tensors of fewer bytes in all go to one rank, so that a reader finds them in one file.
_SMALLEST_PART = 1 << 20


@dataclass(frozen=True)
class SavePlan:
    """Where all shards are stored, and this rank's part of that."""

    catalog: Catalog
    local: LocalSavePlan
    # The key of a tensor whose shards do not add up to its size, if there is one.
    misfit: str | None
    # Whether some shard is stored within only one scope.
    has_single_copies: bool


class SavePlanner:
    """Picks one rank to store each shard. Each scope of `ranks_per_scope` ranks stores its own."""

    def __init__(self, world: World, ranks_per_scope: int) -> None:
        self.world = world
        self.ranks_per_scope = ranks_per_scope
        self._signature: Any = None

    def plan(self, flat: FlatState) -> SavePlan:
        """Returns the plan, the same object for as long as no rank's shards change.

        All ranks call it together.
        """
        world = self.world
        if world.any_rank(flat.signature != self._signature):
            held = _gather_catalog(flat, world)
            decision: Any = self._decide(held) if world.rank == 0 else None
            encoded, misfit, has_single_copies = world.broadcast_object(decision)
            catalog = Catalog(json.loads(encoded))
            catalog.encoded = encoded
            local = flat.plan(set(catalog.held_by(world.rank)))
            self._plan = SavePlan(catalog, local, misfit, has_single_copies)
            self._signature = flat.signature
        return self._plan

    def _decide(self, held: Catalog) -> tuple[bytes, str | None, bool]:
        """Gives the shards with the fewest holders out first, each to the least loaded ones."""
        choices = []
        has_single_copies = False
        for keys, holders in held.alike():
            dtype, _ = held.tensors[keys[0]]
            itemsize = dtype_named(dtype, keys[0]).itemsize
            for shard, ranks in holders.items():
                scopes = defaultdict(list)
                for rank in ranks:
                    scopes[rank // self.ranks_per_scope].append(rank)
                has_single_copies = has_single_copies or len(scopes) == 1
                nbytes = shard.numel * itemsize
                choices += [(some, nbytes, keys, dtype, shard) for some in scopes.values()]
        choices.sort(key=lambda choice: (len(choice[0]), -choice[1]))
        loads = [0] * self.world.size
        stored = []
        for ranks, nbytes, keys, dtype, shard in choices:
            worthwhile = math.ceil(len(keys) * nbytes / _SMALLEST_PART)
            parts = max(1, min(len(ranks), len(keys), worthwhile))
            for part, rank in enumerate(sorted(ranks, key=loads.__getitem__)[:parts]):
                its_keys = keys[part::parts]
                loads[rank] += nbytes * len(its_keys)
                stored.append(Holding(its_keys, dtype, shard, rank))
        return Catalog.of(stored).encoded, held.misfit(), has_single_copies


def _gather_catalog(flat: FlatState, world: World) -> Catalog:
    """On rank 0, the catalog of all that the ranks hold. Each list of keys is sent only once."""
    keys_by_digest = {}
    rows = []
    for keys, dtype, shard, _ in flat.holdings(world.rank):
        digest = checksum(json.dumps(keys).encode())
        keys_by_digest[digest] = keys
        rows.append((digest, dtype, *shard))
    known = world.gather_distinct(keys_by_digest)
    return Catalog.of(
        Holding(known[digest], dtype, TensorShard(*shard), rank)
        for rank, its_rows in enumerate(world.gather_object(rows))
        for digest, dtype, *shard in its_rows
    )
