"""Takes snapshots, and copies each to another node behind the step.

Between them a node's ranks store all that they hold. Each rank writes two slots in turn, here and
on the other node, and begins a snapshot only when the last one is complete on all ranks. So one
snapshot is whole whenever a rank or a node is lost.
"""

import fcntl
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.planner import SavePlan, SavePlanner
from trainer.checkpoint.snapshots import budget
from trainer.checkpoint.snapshots.freeing import sweep_copies
from trainer.checkpoint.snapshots.memory import (
    MemoryClient,
    NodeMemory,
    copy_slots,
    own_slots,
    replica_slot,
)
from trainer.checkpoint.snapshots.slots import HEADER_BYTES, LocalSlot, Name, Slot, SnapshotInfo
from trainer.checkpoint.staging import Buffer, FlatState
from trainer.distributed import host_memory
from trainer.distributed.world import World

_MEASURING_SECONDS = 5.0
# To keep more than before takes so much more room, or a node at the limit would never settle.
_HYSTERESIS = 1.1


class Effort(NamedTuple):
    """What the work behind the step took: the CPU's seconds on both nodes, and the clock's."""

    cpu: float = 0.0
    duration: float = 0.0


class Snapshots:
    """Takes this rank's snapshots."""

    def __init__(
        self, memory: NodeMemory, world: World, gib: float | None, kept: Name | None
    ) -> None:
        """`gib` is a node's budget, or None to measure it. `kept` was resumed from."""
        self.memory = memory
        self.world = world
        self._gib = gib
        self._mine = [LocalSlot(memory.descriptors[slot]) for slot in own_slots(world.local_rank)]
        self._replica_slot = LocalSlot(memory.descriptors[replica_slot(world.local_size)])
        self._local_slots = self._mine if world.local_rank else [*self._mine, self._replica_slot]
        self._planner = SavePlanner(world, world.local_size)
        self._plan: SavePlan | None = None
        # The newest whole snapshot, which the next one must not overwrite.
        self._kept = kept
        self._slot: LocalSlot | None = None
        # The info of the state in that slot, until it is sealed.
        self._unsealed: dict[str, Any] | None = None
        self._laying_out = False
        self._serial = 0
        self._thread: threading.Thread | None = None
        self._process = host_memory.ProcessMemory()
        self._measured_at = 0.0
        # The least budget of any node, the most bytes that one stores, and how often it keeps them.
        self.budget = budget.budget(self._gib, host_memory.free())
        self.shard_bytes = 0.0
        self.copies = budget.OWN
        self.effort = Effort()
        # Why the last snapshot has no copy on another node, if sending it failed.
        self.copy_error: OSError | None = None

    @property
    def pinning_failed(self) -> bool:
        """Whether CUDA refused to pin the memory of either of this rank's slots."""
        return any(slot.buffer and slot.buffer.pinning_failed for slot in self._mine)

    @property
    def busy(self) -> bool:
        """Whether the last snapshot is still being sealed or copied, or a slot being pinned."""
        return bool(self._thread and self._thread.is_alive())

    @property
    def lacks_room_for_copies(self) -> bool:
        """Whether some shard is on only one node, because the budget allows no copy."""
        return self._is_holder and self.copies < budget.WITH_COPIES

    @property
    def _wants_copies(self) -> bool:
        has_holder = self.memory.holder(self.world) is not None
        return bool(has_holder and self._plan and self._plan.has_single_copies)

    @property
    def _is_holder(self) -> bool:
        """Whether another node wants to send copies here. A lone node's go to a spare."""
        return self._wants_copies and self.world.size > self.world.local_size

    @property
    def _copies(self) -> bool:
        return self._wants_copies and not self.lacks_room_for_copies

    def prepare(self, flat: FlatState, in_background: bool = False) -> bool:
        """Makes room for the next snapshot, and says whether there is room now.

        `in_background`, a slot's memory is first mapped and pinned behind the steps, and a later
        call finds it ready. All ranks call it together, and only when none is `busy`.
        """
        plan = self._planner.plan(flat)
        self._unsealed = None
        self._kept = (self._slot and self._slot.name()) or self._kept
        slot = self._slot = min(self._mine, key=self._is_kept)
        is_new, is_stale = self.world.all_reduce_max(
            [
                not slot.buffer or slot.buffer.plan is not plan.local,
                time.monotonic() - self._measured_at > _MEASURING_SECONDS,
            ]
        )
        if is_new or is_stale:
            self._fit(plan)
        if not self.copies:
            return False
        # If that has failed once, the error is raised here.
        self._laying_out = bool(is_new) and in_background and not self._laying_out
        if self._laying_out:
            self._start(self._lay_out, slot, plan)
            return False
        slot.prepare(plan.local, pin=self.world.device.type == "cuda")
        return True

    def _lay_out(self, slot: LocalSlot, plan: SavePlan) -> None:
        torch.cuda.set_device(self.world.device)  # A new thread starts on the first GPU.
        slot.prepare(plan.local, pin=True)

    def _fit(self, plan: SavePlan) -> None:
        """Has all nodes keep as many copies as the fullest one has room for, and frees the rest."""
        world = self.world
        before = self.copies if plan is self._plan else budget.WITH_COPIES
        self._plan = plan
        rows = world.gather_object((plan.local.nbytes, self._usage()))
        nodes = [rows[n : n + world.local_size] for n in range(0, len(rows), world.local_size)]
        shard_bytes = max((sum(nbytes for nbytes, _ in node) for node in nodes), default=0)
        spare = min((budget.spare([usage for _, usage in node]) for node in nodes), default=0)
        self.shard_bytes, spare = world.broadcast_object((shard_bytes, spare))
        self.budget = budget.budget(self._gib, spare)
        fitting, amply = (
            budget.copies_kept(room, self.shard_bytes, self._is_holder)
            for room in (self.budget, self.budget / _HYSTERESIS)
        )
        self.copies = max(min(before, fitting), amply)
        self._measured_at = time.monotonic()
        if not self.copies:
            self._kept = None
        self._free_unused_slots()

    def _usage(self) -> budget.Usage:
        held = sum(512 * os.fstat(slot.descriptor).st_blocks for slot in self._local_slots)
        held += sweep_copies(self.memory, self.world, keep=lambda _: True)
        allocated = host_memory.allocated()
        private = self._process.with_children() if allocated < math.inf else 0
        below_peak = self._process.below_peak()
        return budget.Usage(host_memory.free(), allocated, held, private, below_peak)

    def fill(self, flat: FlatState, info: SnapshotInfo) -> Buffer:
        """Copies this rank's shards into the slot. They stay there until the next `prepare`."""
        assert self._slot and self._slot.buffer
        self._serial += 1
        self._unsealed = self._slot.fill(flat, replace(info, serial=self._serial))
        return self._slot.buffer

    def publish(self) -> None:
        """Makes a snapshot of the filled slot, if there is one, by sealing and copying it."""
        if self._unsealed:
            self._start(self._finish, self._unsealed)
            self._unsealed = None

    def _start(self, work: Callable[..., None], *arguments: Any) -> None:
        self._thread = threading.Thread(target=work, args=arguments, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Waits until this rank's part of the last snapshot is complete."""
        if self._thread:
            self._thread.join()

    def _finish(self, info: dict[str, Any]) -> None:
        assert self._slot and self._plan
        start = time.monotonic()
        self._slot.seal(info, self.world.rank, self._plan.catalog)
        sealing = time.thread_time()
        self.copy_error = None
        if self._copies and (holder := self.memory.holder(self.world)) is not None:
            try:
                with self.memory.connect(holder, self.world) as client:
                    slots = self._copy_slots(client)
                    target = min(slots, key=lambda number: self._is_kept(slots[number]))
                    client.write(target, self._slot.descriptor, HEADER_BYTES)
            except OSError as error:
                self.copy_error = error
        # Receiving takes a node about as long as sending, and it copies the bytes once more.
        cpu = sealing + 3 * (time.thread_time() - sealing)
        self.effort = Effort(cpu, time.monotonic() - start)

    def _copy_slots(self, client: MemoryClient) -> dict[int, Slot]:
        numbers = copy_slots(self.world.local_rank, self.world.local_size)
        return {n: Slot("a copy", functools.partial(client.read_at, n)) for n in numbers}

    def _is_kept(self, slot: Slot) -> bool:
        return self._kept is not None and slot.name() == self._kept

    def _free_unused_slots(self) -> None:
        """Frees the slots that this rank does not write, once the kept snapshot is not in them."""
        for slot in self._local_slots:
            if not (self._is_kept(slot) or (self.copies and slot in self._mine)):
                slot.empty()
        if not (self._is_holder and self._copies):
            sweep_copies(self.memory, self.world, keep=lambda note: note.name == self._kept)

    def rescue(self, flat: FlatState, info: SnapshotInfo) -> None:
        """Stores a whole replica in the node's extra slot, if it fits and none there is as new.

        Any rank may call it alone.
        """
        plan = flat.plan()
        slot = self._replica_slot
        if 3 * plan.nbytes <= self.budget:
            fcntl.lockf(slot.descriptor, fcntl.LOCK_EX)  # Memory, not a shared file system.
            existing = slot.name()
            if not existing or (existing.rollbacks, existing.step) < info.progress.age:
                slot.prepare(plan, pin=False)
                slot.seal(slot.fill(flat, info), 0, Catalog.of(flat.holdings(0)))
            fcntl.lockf(slot.descriptor, fcntl.LOCK_UN)
