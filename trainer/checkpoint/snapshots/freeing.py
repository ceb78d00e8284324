"""Frees the slots of this node that hold nothing worth their memory."""

import contextlib
import functools
from collections.abc import Callable

from trainer.checkpoint.snapshots.memory import NodeMemory, copy_slots, own_slots, replica_slot
from trainer.checkpoint.snapshots.slots import LocalSlot, Name, Note, Slot
from trainer.distributed.world import World


def sweep_copies(memory: NodeMemory, world: World, keep: Callable[[Note], bool]) -> int:
    """Frees this rank's part of the copies held here, unless they are whole and to `keep`.

    It returns the bytes of the others. No node may be sending a copy meanwhile.
    """
    held = 0
    if memory.servers:
        with contextlib.suppress(OSError), memory.connect(world.node, world) as client:
            for number in copy_slots(world.local_rank, world.local_size):
                note = Slot("a copy", functools.partial(client.read_at, number)).sound_note()
                if note and keep(note):
                    held += note.table.offset
                else:
                    client.empty(number)
    return held


def make_room_for_larger_shards(memory: NodeMemory, world: World, kept: Name | None) -> None:
    """Frees what more ranks than these have stored, except the snapshot `kept`.

    After a shrink, ranks whose state is in host memory need more of it than the budget has left.
    """

    def keep(note: Note) -> bool:
        return note.name == kept or note.info.ranks <= world.size

    replica = [] if world.local_rank else [replica_slot(world.local_size)]
    for number in (*own_slots(world.local_rank), *replica):
        slot = LocalSlot(memory.descriptors[number])
        if not ((note := slot.sound_note()) and keep(note)):
            slot.empty()
    sweep_copies(memory, world, keep)
