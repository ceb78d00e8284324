"""Finds the newest snapshot that the nodes' memory holds whole, and reads it."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import Age, Damaged, checksum
from trainer.checkpoint.saved import SavedState
from trainer.checkpoint.shard_files import ShardFile, Table
from trainer.checkpoint.snapshots.memory import (
    NodeMemory,
    copy_slots,
    own_slots,
    replica_slot,
    slot_count,
)
from trainer.checkpoint.snapshots.slots import LocalSlot, Name, Note, Slot, SnapshotInfo
from trainer.distributed.world import World


class Place(NamedTuple):
    """A slot of a node. Nodes are numbered as in `NodeMemory.servers`."""

    node: int
    slot: int


class _Choice(NamedTuple):
    """A snapshot that may be whole, with the places to read each rank's shards from."""

    name: Name
    info: SnapshotInfo
    catalog: bytes
    places: dict[int, list[Place]]


class SnapshotFinder:
    """Looks through the slots of all nodes, the idle ones too. All ranks use it together."""

    def __init__(self, memory: NodeMemory, world: World) -> None:
        self.memory = memory
        self.world = world
        # On rank 0: what is wrong with each slot that is damaged, and the newest snapshot that was
        # given up for lack of a part.
        self.damage: list[str] = []
        self.incomplete: Name | None = None

    def newest(self, after: Age, verify: bool = True) -> "Snapshot | None":
        """The newest snapshot of a later age that is whole and sound, or None.

        Without `verify`, damage to its tensors shows only as they are read, and all ranks then
        raise `Damaged`.
        """
        world = self.world
        notes, damage = self._read_notes()
        rows = [
            (note.name, note.rank, place, checksum(json.dumps(note.info.values).encode()))
            for place, note in notes.items()
            if note.info.progress.age > after
        ]
        gathered = world.gather_object((rows, damage))
        self.damage = []
        # For each snapshot and rank, its places, with a digest of the plain values in each.
        found: dict[Name, dict[int, dict[Place, str]]] = defaultdict(lambda: defaultdict(dict))
        for its_rows, its_damage in gathered:
            self.damage += its_damage
            for name, rank, place, values in its_rows:
                found[name][rank][place] = values
        while choice := world.broadcast_object(self._choose(found) if world.rank == 0 else None):
            if not verify:
                return Snapshot(choice, self, verified=False)
            used = {place for places in choice.places.values() for place in places}
            faults = {p: why for p in used & notes.keys() if (why := self._verify(p, notes[p]))}
            by_rank = world.gather_object(faults)
            for its_faults in by_rank:
                for place, why in its_faults.items():
                    self._reject(found[choice.name], place, why)
            if not world.broadcast_object(any(by_rank)):
                return Snapshot(choice, self, verified=True)
        return None

    @contextlib.contextmanager
    def open(self, place: Place) -> Iterator[Slot]:
        """Opens a slot of any node, or raises `OSError` if that node cannot be reached."""
        memory = self.memory
        where = memory.servers[place.node][0] if memory.servers else "this node"
        title = f"slot {place.slot} in the memory of {where}"
        if place.node == self.world.node and place.slot < len(memory.descriptors):
            yield LocalSlot(memory.descriptors[place.slot], title)
        else:
            with memory.connect(place.node, self.world) as client:
                yield Slot(title, functools.partial(client.read_at, place.slot))

    def _places(self) -> list[Place]:
        """The slots that this rank looks at: some of its node's, and its share of idle nodes'."""
        world = self.world
        servers = self.memory.servers
        mine = [*own_slots(world.local_rank)]
        if not world.local_rank:
            mine.append(replica_slot(world.local_size))
        if servers:
            mine += copy_slots(world.local_rank, world.local_size)
        idle = [
            Place(node, slot)
            for node in range(world.size // world.local_size, len(servers))
            for slot in range(slot_count(world.local_size))
        ]
        return [Place(world.node, slot) for slot in mine] + idle[world.rank :: world.size]

    def _read_notes(self) -> tuple[dict[Place, Note], list[str]]:
        notes = {}
        damage = []
        unreachable = set()
        for place in self._places():
            try:
                if place.node not in unreachable:
                    with self.open(place) as slot:
                        if note := slot.note():
                            notes[place] = note
            except Damaged as error:
                damage.append(str(error))
            except OSError:  # A spare may have gone, unnoticed so far.
                unreachable.add(place.node)
        return notes, damage

    def _verify(self, place: Place, note: Note) -> str | None:
        """Reads every byte of a slot before anything relies on it, and returns what is wrong."""
        try:
            with self.open(place) as slot:
                slot.file.verify(slot.table(note).values())
        except (Damaged, OSError) as error:
            return str(error)
        return None

    def _reject(self, parts: dict[int, dict[Place, str]], place: Place, why: str) -> None:
        self.damage.append(why)
        for rank in [rank for rank, places in parts.items() if place in places]:
            del parts[rank][place]
            if not parts[rank]:
                del parts[rank]

    def _choose(self, found: dict[Name, dict[int, dict[Place, str]]]) -> _Choice | None:
        """On rank 0: the newest snapshot of which some slot has each shard."""
        for name in sorted(found, reverse=True):
            parts = found[name]
            if not (description := self._describe(parts)):
                continue
            info, catalog = description
            if Catalog(json.loads(catalog)).is_whole_with(parts):
                places = {rank: self._originals_first(list(at)) for rank, at in parts.items()}
                return _Choice(name, info, catalog, places)
            self.incomplete = self.incomplete or name
        return None

    def _originals_first(self, places: list[Place]) -> list[Place]:
        """The places that are no copies, if there are any. Most ranks then read their own slot."""
        last_own = replica_slot(self.world.local_size)
        return [place for place in places if place.slot <= last_own] or places

    def _describe(self, parts: dict[int, dict[Place, str]]) -> tuple[SnapshotInfo, bytes] | None:
        """Reads a snapshot's catalog, and its info with the plain values of all ranks."""
        infos: dict[str, SnapshotInfo] = {}
        catalog = b""
        listed = [entry for _, places in sorted(parts.items()) for entry in places.items()]
        for place, values in listed:
            try:
                if values not in infos:
                    with self.open(place) as slot:
                        note = slot.note()
                        assert note
                        catalog = catalog or slot.file.read(note.catalog)
                    infos[values] = note.info
            except (Damaged, OSError) as error:
                self._reject(parts, place, str(error))
        if not infos:
            return None
        # Where ranks differ, the lowest rank's value wins.
        merged = {k: v for one in reversed(infos.values()) for k, v in (one.values or {}).items()}
        return replace(next(iter(infos.values())), values=merged), catalog


class Snapshot(SavedState):
    """A saved state in the nodes' memory. Each rank fetches only the chunks that it needs."""

    name = "the snapshot in memory"

    def __init__(self, choice: _Choice, finder: SnapshotFinder, verified: bool) -> None:
        self.identity = choice.name
        self._verified = verified
        self.note = choice.info
        catalog = Catalog(json.loads(choice.catalog))
        super().__init__(self.note.progress, self.note.values or {}, catalog, finder.world)
        self._finder = finder
        self._node = finder.world.node
        self._places = {rank: self._nearest(places) for rank, places in choice.places.items()}

    def _nearest(self, places: list[Place]) -> Place:
        """One on this node if there is one. Otherwise the nodes spread out over the choices."""
        local = [place for place in places if place.node == self._node]
        return local[0] if local else places[self._node % len(places)]

    def _choose(self, ranks: list[int]) -> int:
        available = {self._places[rank]: rank for rank in ranks if rank in self._places}
        return available[self._nearest(list(available))]

    @contextlib.contextmanager
    def _open(self, rank: int) -> Iterator[tuple[ShardFile, Table]]:
        try:
            with self._finder.open(self._places[rank]) as slot:
                note = slot.note()
                if not note or note.name != self.identity:
                    raise Damaged(f"{slot.file.name} has changed")
                yield slot.file, slot.table(note)
        except (Damaged, OSError) as error:
            # If it was sound a moment ago, a restart looks at all slots again.
            raise (OSError if self._verified else Damaged)(str(error)) from None
