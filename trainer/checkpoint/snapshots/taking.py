"""Takes snapshots, and copies each to another node behind the step.

Between them a node's ranks store all that they hold. Each rank writes two slots in turn, here and
on the other node, and begins a snapshot only when the last one is complete on all ranks. So one
snapshot is whole whenever a rank or a node is lost.
"""

import contextlib
import fcntl
import functools
import threading
import time
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.planner import SavePlan, SavePlanner
from trainer.checkpoint.snapshots.memory import MemoryClient, NodeMemory, copy_slots, own_slots
from trainer.checkpoint.snapshots.slots import HEADER_BYTES, LocalSlot, Name, Slot, SnapshotInfo
from trainer.checkpoint.staging import FlatState
from trainer.distributed.world import World


class Effort(NamedTuple):
    """What the work behind the step took: the CPU's seconds on both nodes, and the clock's."""

    cpu: float = 0.0
    duration: float = 0.0


class Snapshots:
    """Takes this rank's snapshots."""

    def __init__(self, memory: NodeMemory, world: World, budget: float, kept: Name | None) -> None:
        """`budget` is the node's, in bytes. `kept` is the snapshot that was resumed from."""
        self.memory = memory
        self.world = world
        self.budget = budget
        self._mine = [LocalSlot(memory.descriptors[slot]) for slot in own_slots(world.local_rank)]
        self._replica_slot = LocalSlot(memory.descriptors[-1])
        self._planner = SavePlanner(world, world.local_size)
        self._plan: SavePlan | None = None
        # The newest whole snapshot, which the next one must not overwrite.
        self._kept = kept
        self._slot: LocalSlot | None = None
        self._serial = 0
        self._thread: threading.Thread | None = None
        # Whether two snapshots fit the budget, and whether two more of another node do.
        self.fits = budget > 0
        self._copies_fit = False
        self.effort = Effort()
        # Why the last snapshot has no copy on another node, if sending it failed.
        self.copy_error: OSError | None = None

    @property
    def pinning_failed(self) -> bool:
        """Whether CUDA refused to pin the memory of either of this rank's slots."""
        return any(slot.buffer and slot.buffer.pinning_failed for slot in self._mine)

    @property
    def busy(self) -> bool:
        """Whether the last snapshot is still being sealed or copied."""
        return bool(self._thread and self._thread.is_alive())

    @property
    def lacks_room_for_copies(self) -> bool:
        """Whether some shard is on only one node, because the budget allows no copy."""
        return self._wants_copies and not self._copies_fit

    @property
    def _wants_copies(self) -> bool:
        has_holder = self.memory.holder(self.world) is not None
        return bool(has_holder and self._plan and self._plan.has_single_copies)

    @property
    def _copies(self) -> bool:
        return self._wants_copies and self._copies_fit

    def bytes_needed(self, flat: FlatState) -> int:
        """This rank's part of the node's memory for snapshots. All ranks call it together."""
        plan = self._planner.plan(flat)
        if plan is not self._plan:
            world = self.world
            self._plan = plan
            largest, least_budget = world.all_reduce_max([plan.local.nbytes, -self.budget])
            room = -least_budget / (largest * world.local_size)
            self.fits = room >= 2
            self._copies_fit = room >= 4
        return plan.local.nbytes * (4 if self._copies else 2) if self.fits else 0

    def prepare(self, flat: FlatState) -> bool:
        """Makes room for the next snapshot, if that fits.

        All ranks call it together, and only when none is `busy`.
        """
        self.bytes_needed(flat)
        if self._slot:
            self._kept = self._slot.name()
        if self._serial < 2:
            self._free_unused_slots()
        if self.fits and self._plan:
            self._slot = min(self._mine, key=self._is_kept)
            self._slot.prepare(self._plan.local, pin=self.world.device.type == "cuda")
        return self.fits

    def take(self, flat: FlatState, info: SnapshotInfo) -> None:
        """Copies this rank's shards into the slot that `prepare` has made ready."""
        assert self._slot
        self._serial += 1
        fields = self._slot.fill(flat, replace(info, serial=self._serial))
        self._thread = threading.Thread(target=self._finish, args=(fields,), daemon=True)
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
        """Frees what an earlier attempt has left in slots that this one does not write."""
        if not self.world.local_rank and not self._is_kept(self._replica_slot):
            self._replica_slot.empty()
        is_holder = self._copies and self.world.size > self.world.local_size
        if self.memory.servers and not is_holder:
            with (
                contextlib.suppress(OSError),
                self.memory.connect(self.world.node, self.world) as client,
            ):
                for number, slot in self._copy_slots(client).items():
                    if not self._is_kept(slot):
                        client.empty(number)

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
