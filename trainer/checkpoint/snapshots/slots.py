"""The layout of a slot: a header, one rank's shards, their table, the catalog and a note."""

import functools
import itertools
import json
import os
import struct
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import xxhash

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import CHUNK, Damaged, Progress, checksum
from trainer.checkpoint.shard_files import (
    Record,
    ShardFile,
    Span,
    Table,
    chunk_edges,
    decode_table,
    encode_table,
)
from trainer.checkpoint.staging import Buffer, FlatState, LocalSavePlan

# Where the note starts, its length and its checksum, and then a checksum of those three.
# Zeros mean that the slot is empty.
_HEADER = struct.Struct("<QQ16sQ")
HEADER_BYTES = _HEADER.size


@dataclass
class SnapshotInfo:
    """What a snapshot holds besides its tensors."""

    progress: Progress
    attempt: int
    fingerprint: str
    # Training time since the last checkpoint, or a run that fails often would never write one.
    unsaved_seconds: float
    labels: list[str] | None = None
    # The loss and gradient norm of its step, if their row may not have been written.
    result: dict[str, float] | None = None
    values: dict[str, Any] | None = None
    # Counts an attempt's snapshots, since a step may be taken twice.
    serial: int = 0
    # How many ranks have taken it.
    ranks: int = 0
    # The scores of its step, if that step must get a checkpoint and had none yet.
    owed: dict[str, float] | None = None


class Name(NamedTuple):
    """What all slots of one snapshot share. The greatest is the one to resume from."""

    rollbacks: int
    step: int
    attempt: int
    is_replica: bool
    serial: int
    catalog: str


class Note(NamedTuple):
    """Says what a slot holds: the shards that `rank` has stored for one snapshot."""

    info: SnapshotInfo
    rank: int
    table: Span
    catalog: Span

    @property
    def name(self) -> Name:
        """The snapshot's identity."""
        info = self.info
        is_replica = info.result is not None
        return Name(
            *info.progress.age, info.attempt, is_replica, info.serial, self.catalog.checksum
        )


class Slot:
    """Reads a slot, on this node or another."""

    def __init__(self, title: str, read_at: Callable[[memoryview, int], int]) -> None:
        self.file = ShardFile(title, read_at)

    def note(self) -> Note | None:
        """Returns None if the slot is empty or half written, and raises if it is damaged."""
        header = bytearray(HEADER_BYTES)
        self.file.read_at(memoryview(header), 0)
        if not any(header):
            return None
        offset, length, digest, _ = _HEADER.unpack(header)
        if header != _header(offset, length, digest):
            raise Damaged(f"{self.file.name} has a damaged header")
        fields, rank, table, catalog = json.loads(
            self.file.read(Span(offset, length, digest.decode()))
        )
        info = SnapshotInfo(**fields | {"progress": Progress(**fields["progress"])})
        return Note(info, rank, Span(*table), Span(*catalog))

    def sound_note(self) -> Note | None:
        """As `note`, but a damaged slot counts as empty."""
        try:
            return self.note()
        except Damaged:
            return None

    def name(self) -> Name | None:
        """The snapshot that it holds a part of, if any."""
        return note.name if (note := self.sound_note()) else None

    def table(self, note: Note) -> Table:
        """Where each shard lies."""
        return decode_table(self.file.read(note.table))


class LocalSlot(Slot):
    """A slot of this node, which a rank can also write."""

    def __init__(self, descriptor: int, title: str = "a snapshot") -> None:
        super().__init__(title, functools.partial(_read_at, descriptor))
        self.descriptor = descriptor
        self.buffer: Buffer | None = None

    def prepare(self, plan: LocalSavePlan, pin: bool) -> None:
        """Marks the slot as empty, and lays it out for `plan` unless it already is."""
        os.pwrite(self.descriptor, bytes(HEADER_BYTES), 0)
        if not self.buffer or self.buffer.plan is not plan:
            self.buffer = None
            os.ftruncate(self.descriptor, plan.nbytes)
            self.buffer = Buffer(plan, pin, self.descriptor)

    def fill(self, flat: FlatState, info: SnapshotInfo) -> dict[str, Any]:
        """Copies the shards into a prepared slot, and returns a copy of `info` for `seal`."""
        assert self.buffer
        self.buffer.fill(flat)
        return asdict(replace(info, values=flat.values))

    def seal(self, info: dict[str, Any], rank: int, catalog: Catalog) -> None:
        """Adds the checksums and the note. The header goes last, and makes the slot count."""
        assert self.buffer
        table = {}
        for key, dtype, shard, start in self.buffer.plan.shards:
            length = shard.numel * dtype.itemsize
            count = max(1, length // CHUNK)
            data = self.buffer.memory[start : start + length]
            chunks = itertools.pairwise(chunk_edges(length, count, 0, count - 1))
            checksums = [checksum(data[begin:end]) for begin, end in chunks]
            table[key, shard.offset] = Record(start, length, 0, checksums)
        table_span = self._append(encode_table(table), self.buffer.plan.nbytes)
        catalog_span = self._append(catalog.encoded, table_span.offset + table_span.length)
        note = json.dumps([info, rank, table_span, catalog_span]).encode()
        offset, length, digest = self._append(note, catalog_span.offset + catalog_span.length)
        os.pwrite(self.descriptor, _header(offset, length, digest.encode()), 0)

    def empty(self) -> None:
        """Frees the slot's memory."""
        self.buffer = None
        os.ftruncate(self.descriptor, 0)

    def _append(self, data: bytes, offset: int) -> Span:
        os.pwrite(self.descriptor, data, offset)
        return Span(offset, len(data), checksum(data))


def _header(offset: int, length: int, digest: bytes) -> bytes:
    seal = xxhash.xxh3_64_intdigest(_HEADER.pack(offset, length, digest, 0))
    return _HEADER.pack(offset, length, digest, seal)


def _read_at(descriptor: int, view: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [view], offset)
