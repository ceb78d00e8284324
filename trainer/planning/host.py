"""Estimates what a layout needs of a node's host memory, and which snapshots it then keeps."""

from dataclasses import dataclass, replace
from typing import Any

from trainer.checkpoint.snapshots import budget
from trainer.planning import memory
from trainer.planning.layouts import Layout

_GIB = 2**30
# Assumed for a rank's process: with CUDA's and NCCL's libraries and buffers, and without.
_GPU_RANK = 6 * _GIB
_CPU_RANK = _GIB // 2
_LOADER = _GIB // 2
_USUAL_LOADERS = 4
# What the operating system and its daemons leave to a job.
USABLE = 0.95


@dataclass(frozen=True)
class HostMemory:
    """The bytes of one node under a layout."""

    # What its ranks and their loaders take, and one copy of the shards that they hold.
    ranks: float
    shards: float
    # Whether the node must hold another's copies, for a shard would otherwise exist only there.
    is_holder: bool

    @classmethod
    def of(cls, layout: Layout) -> "HostMemory":
        """The estimate for the fullest node."""
        job = layout.job
        replicas = layout.replicas if layout.fsdp or layout.zero else layout.dp
        ranks_of_a_replica = layout.shards * layout.tp
        distinct = max(min(job.per_node, ranks_of_a_replica), job.per_node / replicas)
        has_twin = replicas > 1 and replicas * ranks_of_a_replica > job.per_node
        return cls(
            job.per_node * _of_a_rank(layout),
            distinct * layout.largest(memory.saved),
            is_holder=job.ranks > job.per_node and not has_twin,
        )

    @property
    def copies_wanted(self) -> int:
        """How many copies of its shards a node keeps if it has the memory."""
        return budget.WITH_COPIES if self.is_holder else budget.OWN

    def copies_kept(self, usable_gib: float, snapshot_gib: float | None) -> int:
        """How many it keeps if the job has `usable_gib`, under `launch.snapshot_gib`."""
        allowed = budget.budget(snapshot_gib, usable_gib * _GIB - self.ranks)
        return budget.copies_kept(allowed, self.shards, self.is_holder)

    def gib_for(self, copies: int) -> float:
        """What the job needs to keep so many. Without any, a save makes one of its own."""
        return (self.ranks + budget.spare_for(max(1, copies) * self.shards)) / _GIB


def _of_a_rank(layout: Layout) -> float:
    job = layout.job
    workers = job.config.loader.workers
    if not job.machine.is_gpu:
        return _CPU_RANK + _LOADER * (workers or 0) + layout.largest(memory.peak)
    offloaded = 0.0
    if layout.offload:
        strategy: Any = layout.strategy
        plain = Layout(job, replace(strategy, offload=False), layout.micro_batch, layout.recompute)
        offloaded = plain.largest(memory.state)
    return _GPU_RANK + _LOADER * (_USUAL_LOADERS if workers is None else workers) + offloaded
