"""Has each of Muon's matrices orthogonalised once, whole, on one of the ranks that hold it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.shards import Sharding, TensorShard
from trainer.optim.combined import parts_of
from trainer.optim.muon import Muon, uses_muon
from trainer.strategies import StrategyInputs
from trainer.strategies.blocks import find_blocks

# For each rank of the group: the tensors, by some key, and the parts of them that it exchanges.
_Pieces = dict[int, list[tuple[Any, tuple[slice, ...]]]]
_Holders = dict[TensorShard, list[int]]


def block_matrices(model: nn.Module) -> list[str]:
    """The names of the weights that Muon takes: the blocks' matrices and stacks of experts."""
    blocks = nn.ModuleList(find_blocks(model))
    tables = nn.ModuleList(m for m in blocks.modules() if isinstance(m, nn.Embedding))
    taken = {p for p in blocks.parameters() if p.ndim == 2 and p.is_floating_point()}
    taken |= {p for name, p in blocks.named_parameters() if p.ndim == 3 and "experts." in name}
    taken -= set(tables.parameters())
    return [name for name, p in model.named_parameters() if p in taken and p.requires_grad]


def share_muon(
    optimizer: Optimizer,
    named: dict[str, nn.Parameter],
    shardings: dict[str, Sharding],
    setup: StrategyInputs,
    replica_group: Any,
    make_group: Callable[[], Any] = lambda: None,
) -> None:
    """Sets up the Muons in `optimizer`.

    The ranks of `replica_group` hold the same shards, and those of the other the same layers.
    The first is None if there is only one replica.
    """
    if not uses_muon(setup.optimizer):
        return
    group = make_group()
    for muon in parts_of(optimizer):
        if isinstance(muon, Muon):
            muon.dtype = torch.bfloat16 if setup.dtype == torch.bfloat16 else None
            taken = {parameter for one in muon.param_groups for parameter in one["params"]}
            matrices = {p: shardings[name] for name, p in sorted(named.items()) if p in taken}
            if setup.world.size > setup.dims.pp:
                muon.on_whole = MatrixExchange(matrices, setup, group, replica_group)


@dataclass
class _Transfer:
    """One all-to-all. It is skipped if no rank has anything for another."""

    sources: _Pieces = field(default_factory=lambda: defaultdict(list))
    targets: _Pieces = field(default_factory=lambda: defaultdict(list))
    crosses_ranks: bool = False


class MatrixExchange:
    """Gathers each matrix on its owner and sends the result back, in two all-to-alls for all.

    Those stay within the owner's replica, which then broadcasts its results to the others.
    """

    def __init__(
        self, matrices: dict[Any, Sharding], setup: StrategyInputs, group: Any, replica_group: Any
    ) -> None:
        """All ranks of `group` give the same matrices in the same order, and so make one plan."""
        self.group = group
        self.replica_group = replica_group
        self.device = setup.world.device
        self.ranks = setup.world.size // setup.dims.pp
        first = setup.world.rank // self.ranks * self.ranks
        self.rank = setup.world.rank - first
        self._matrices = list(matrices)
        # The matrices that this rank owns, as a parameter and a part of it.
        self._owned: list[tuple[Any, TensorShard]] = []
        # Those that no other rank holds any of, as a parameter.
        self._alone: list[Any] = []
        self._gather = _Transfer()
        self._scatter = _Transfer()
        # By replica: the parts of this rank's shards that are computed there.
        self._broadcasts: _Pieces = defaultdict(list)
        self._replica_size = self.ranks // (replica_group.size() if replica_group else 1)
        ranks = range(first, first + self.ranks)
        stacks = functools.cache(functools.partial(_stacks, setup.dims, ranks))
        loads: Counter[int] = Counter()
        for parameter in sorted(matrices, key=lambda one: -_work(matrices[one].shape)):
            for stack, holders in stacks(matrices[parameter]):
                candidates = sorted(
                    (rank for some in holders.values() for rank in some), key=loads.__getitem__
                )
                if len(candidates) == 1:
                    self._alone += [parameter] if candidates == [self.rank] else []
                    continue
                for owner, unit in zip(candidates, _units(stack, len(candidates)), strict=False):
                    loads[owner] += _work(unit.size)
                    self._plan(parameter, unit, owner, holders)

    def _plan(self, parameter: Any, unit: TensorShard, owner: int, holders: _Holders) -> None:
        name = (parameter, unit)
        if owner == self.rank:
            self._owned.append(name)
        replica = owner // self._replica_size
        for shard, everywhere in holders.items():
            if self.rank in everywhere and self._replica_size < self.ranks:
                common = shard.intersect(unit)
                assert common
                self._broadcasts[replica].append((parameter, common.slices(shard)))
            ranks = [rank for rank in everywhere if rank // self._replica_size == replica]
            source = owner if owner in ranks else ranks[owner % len(ranks)]
            self._gather.crosses_ranks |= source != owner
            self._scatter.crosses_ranks |= ranks != [owner]
            if self.rank != owner and self.rank not in ranks:
                continue
            common = shard.intersect(unit)
            assert common
            if self.rank == source:
                self._gather.sources[owner].append((parameter, common.slices(shard)))
            if self.rank in ranks:
                self._scatter.targets[owner].append((parameter, common.slices(shard)))
            if self.rank == owner:
                piece = (len(self._owned) - 1, common.slices(unit))
                self._gather.targets[source].append(piece)
                for rank in ranks:
                    self._scatter.sources[rank].append(piece)

    def __call__(self, parts: dict[Tensor, Tensor], function: Any) -> dict[Tensor, Tensor]:
        """Overwrites this rank's `parts` with those of `function` of the whole matrices."""
        like = next(iter(parts.values()))
        parts = {p: parts[p] if p in parts else like.new_zeros(p.shape) for p in self._matrices}
        whole = [like.new_empty(unit.size, device=self.device) for _, unit in self._owned]
        self._move(self._gather, parts, whole, like.dtype)
        for number, matrices in enumerate(whole):
            whole[number] = function(matrices)
        self._move(self._scatter, whole, parts, like.dtype)
        for replica, pieces in sorted(self._broadcasts.items()):
            self._broadcast([parts[parameter][at] for parameter, at in pieces], replica)
        for parameter in self._alone:
            parts[parameter].copy_(function(parts[parameter].to(self.device)))
        return parts

    def _move(self, transfer: _Transfer, sources: Any, targets: Any, dtype: torch.dtype) -> None:
        leaving = [[sources[k][at] for k, at in transfer.sources[r]] for r in range(self.ranks)]
        arriving = [[targets[k][at] for k, at in transfer.targets[r]] for r in range(self.ranks)]
        for source, target in zip(leaving[self.rank], arriving[self.rank], strict=True):
            target.copy_(source)
        if not transfer.crosses_ranks:
            return
        leaving[self.rank] = arriving[self.rank] = []
        sent, sent_sizes, outgoing = self._buffer(leaving, dtype)
        received, received_sizes, incoming = self._buffer(arriving, dtype)
        for view, flat in outgoing:
            flat.copy_(view)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.group)
        for view, flat in incoming:
            view.copy_(flat)

    def _broadcast(self, views: list[Tensor], replica: int) -> None:
        buffer, _, places = self._buffer([views], views[0].dtype)
        sends = self.replica_group.rank() == replica
        for view, flat in places if sends else ():
            flat.copy_(view)
        dist.broadcast(buffer, group=self.replica_group, group_src=replica)
        for view, flat in () if sends else places:
            view.copy_(flat)

    def _buffer(self, by_rank: list[list[Tensor]], dtype: torch.dtype) -> tuple[Any, Any, Any]:
        """A flat buffer for the views, its size for each rank, and each view with its place."""
        views = [view for some in by_rank for view in some]
        sizes = [sum(view.numel() for view in some) for some in by_rank]
        buffer = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        places = buffer.split([view.numel() for view in views]) if views else ()
        return buffer, sizes, [(v, p.view(v.shape)) for v, p in zip(views, places, strict=True)]


def _stacks(
    dims: ParallelDims, ranks: range, sharding: Sharding
) -> list[tuple[TensorShard, _Holders]]:
    """The matrix, or each run of experts that the same ranks hold, with its shards' holders."""
    whole = TensorShard.whole(sharding.shape)
    found: dict[TensorShard, _Holders] = defaultdict(lambda: defaultdict(list))
    for number, rank in enumerate(ranks):
        shard = sharding.shard(dims, rank)
        stack = whole
        if len(whole.shape) == 3:
            stack = TensorShard(
                whole.shape, (shard.offset[0], 0, 0), (shard.size[0], *whole.size[1:])
            )
        if shard.numel:
            found[stack][shard].append(number)
    return list(found.items())


def _units(stack: TensorShard, ranks: int) -> Iterator[TensorShard]:
    """Divides a run of experts among so many ranks. A single matrix stays whole."""
    count = ranks if len(stack.shape) == 3 else 1
    return (unit for index in range(count) if (unit := stack.chunk(0, index, count)).numel)


def _work(shape: tuple[int, ...]) -> int:
    """Proportional to the multiplications that orthogonalising such matrices takes."""
    *stack, rows, columns = shape
    short = min(rows, columns)
    return (stack[0] if stack else 1) * short**2 * (2 * max(rows, columns) + short)
