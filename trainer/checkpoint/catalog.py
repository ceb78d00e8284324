"""Says which ranks hold each shard of each tensor, in a size that does not multiply the two.

A large model repeats a few shapes, so a rank holds the same shard of many tensors. The catalog
lists such tensors once, as a group, with the shards that they have in common.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from trainer.distributed.shards import TensorShard

Keys = tuple[str, ...]
# The ranks that hold each shard of one tensor.
Holders = dict[TensorShard, list[int]]


class Holding(NamedTuple):
    """Says that `rank` holds the same `shard` of each of the tensors `keys`."""

    keys: Keys
    dtype: str
    shard: TensorShard
    rank: int


class Catalog:
    """The shards of a whole state, and the ranks that hold each."""

    def __init__(self, groups: list[Any]) -> None:
        """A group is `[keys, dtype, shape, shards]`, and each shard `[offset, size, rank]`."""
        self._groups = groups
        # The dtype and the shape of each tensor.
        self.tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._groups_of: dict[str, tuple[int, ...]] = defaultdict(tuple)
        for number, (keys, dtype, shape, _) in enumerate(groups):
            for key in keys:
                self.tensors.setdefault(key, (dtype, tuple(shape)))
                self._groups_of[key] += (number,)
        self._holders: dict[tuple[int, ...], Holders] = {}
        self._covering: dict[Any, list[tuple[TensorShard, TensorShard]]] = {}

    @classmethod
    def of(cls, holdings: Iterable[Holding]) -> "Catalog":
        """Puts a catalog together from what each rank holds."""
        shards = defaultdict(list)
        for keys, dtype, shard, rank in holdings:
            shards[keys, dtype, shard.shape].append((shard.offset, shard.size, rank))
        return cls([(*group, held) for group, held in shards.items()])

    @functools.cached_property
    def encoded(self) -> bytes:
        """The groups as JSON."""
        return json.dumps(self._groups, separators=(",", ":")).encode()

    @property
    def count(self) -> int:
        """How many shards the ranks hold in all."""
        return sum(len(keys) * len(shards) for keys, _, _, shards in self._groups)

    def holders(self, key: str) -> Holders:
        """The shards of the tensor `key`, each with the ranks that hold it."""
        numbers = self._groups_of.get(key, ())
        if numbers not in self._holders:
            found: Holders = {}
            for number in numbers:
                _, _, shape, shards = self._groups[number]
                shape = tuple(shape)
                for offset, size, rank in shards:
                    shard = TensorShard(shape, tuple(offset), tuple(size))
                    found.setdefault(shard, []).append(rank)
            self._holders[numbers] = found
        return self._holders[numbers]

    def alike(self) -> Iterator[tuple[Keys, Holders]]:
        """Yields each set of tensors that are cut and held in the same way, with their holders."""
        by_groups = defaultdict(list)
        for key, numbers in self._groups_of.items():
            by_groups[numbers].append(key)
        for keys in by_groups.values():
            yield tuple(keys), self.holders(keys[0])

    def covering(self, key: str, wanted: TensorShard) -> list[tuple[TensorShard, TensorShard]]:
        """The shards of `key` that overlap `wanted`, each with the part that both have."""
        holders = self.holders(key)
        if wanted in holders:
            return [(wanted, wanted)]
        question = (self._groups_of.get(key), wanted)
        if question not in self._covering:
            self._covering[question] = [
                (shard, common) for shard in holders if (common := shard.intersect(wanted))
            ]
        return self._covering[question]

    def misfit(self) -> str | None:
        """The key of a tensor whose shards leave a gap or overlap, if there is one."""
        for (key, *_), holders in self.alike():
            _, shape = self.tensors[key]
            if sum(shard.numel for shard in holders) != math.prod(shape):
                return key
        return None

    def is_whole_with(self, ranks: Container[int]) -> bool:
        """Whether these ranks hold every shard between them."""
        if all(rank in ranks for *_, shards in self._groups for _, _, rank in shards):
            return True
        return all(
            any(rank in ranks for rank in shard_holders)
            for _, holders in self.alike()
            for shard_holders in holders.values()
        )

    def held_by(self, rank: int) -> Iterator[tuple[str, TensorShard]]:
        """Yields the key and the shard of all that `rank` holds."""
        for keys, _, shape, shards in self._groups:
            for offset, size, holder in shards:
                if holder == rank:
                    shard = TensorShard(tuple(shape), tuple(offset), tuple(size))
                    yield from ((key, shard) for key in keys)
