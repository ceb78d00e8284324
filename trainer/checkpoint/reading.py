"""Reads a committed checkpoint. Each byte is verified as it is read, and none is unpickled."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import BinaryIO

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import DCP_METADATA, INDEX, MANIFEST, Damaged, Manifest, checksum
from trainer.checkpoint.saved import SavedState, sync_errors
from trainer.checkpoint.shard_files import Record, ShardFile, Span, Table, decode_table
from trainer.checkpoint.storage import Storage
from trainer.config import upgrade
from trainer.distributed.world import World

# How long a file that another node has written may take to appear here.
_VISIBILITY_SECONDS = 10


class Folder:
    """Reads a checkpoint's files. A missing one is damage; other errors are worth a retry."""

    def __init__(self, storage: Storage, name: str, world: World | None = None) -> None:
        self.storage = storage
        self.name = name
        several_nodes = world and world.size > world.local_size
        self._wait_seconds = _VISIBILITY_SECONDS if several_nodes else 0

    def open(self, file: str) -> BinaryIO:
        """Opens `file`. With several nodes, it waits a while for a missing one to appear."""
        if "/" in file:
            raise self.damaged(file, "lies outside the checkpoint")
        deadline = time.monotonic() + self._wait_seconds
        while True:
            try:
                return self.storage.open(f"{self.name}/{file}")
            except FileNotFoundError:
                if time.monotonic() >= deadline:
                    raise self.damaged(file, "is missing") from None
            self.storage.names(self.name)  # Makes an NFS client forget that it was absent.
            time.sleep(0.2)

    def read(self, file: str, expected: str | None = None) -> bytes:
        """Returns the bytes of `file`, checked against the checksum `expected` if there is one."""
        with self.open(file) as stream:
            raw = stream.read()
        if expected and checksum(raw) != expected:
            raise self.damaged(file, "does not match its checksum")
        return raw

    def manifest(self) -> Manifest:
        """Reads and verifies the manifest."""
        try:
            return Manifest.decode(self.read(MANIFEST))
        except (ValueError, LookupError, TypeError):
            raise self.damaged(MANIFEST, "does not match its checksum") from None

    def damaged(self, file: str, how: str) -> Damaged:
        """Returns the error to raise for `file`, where `how` says what is wrong with it."""
        return Damaged(f"{self.storage.url}/{self.name}/{file} {how}")


class Checkpoint(SavedState):
    """A saved state in storage. Opening it reads the manifest and the index, and no tensors."""

    def __init__(self, storage: Storage, name: str, world: World | None = None) -> None:
        self.name = f"{storage.url}/{name}"
        self.folder = Folder(storage, name, world)
        with sync_errors(world):
            self.manifest = self.folder.manifest()
            checksums = self.manifest.checksums
            if DCP_METADATA in checksums and (not world or world.rank == 0):
                self.folder.read(DCP_METADATA, checksums[DCP_METADATA])
            index = upgrade.index(json.loads(self.folder.read(INDEX, checksums[INDEX])))
        # The name of each rank's file, where its table lies, and the tables that have been read.
        self.files: dict[int, str] = {rank: file for rank, file, *_ in index["files"]}
        self._spans = {rank: Span(*span) for rank, _, *span in index["files"] if span}
        self._tables: dict[int, Table] = {
            rank: {(key, tuple(offset)): Record(*record) for key, offset, record in rows}
            for rank, rows in index.get("tables", {}).items()
        }
        catalog = Catalog(index["tensors"])
        upgrade.complete(self.manifest, catalog.tensors)
        super().__init__(self.manifest.progress, self.manifest.values, catalog, world)

    @contextlib.contextmanager
    def _open(self, rank: int) -> Iterator[tuple[ShardFile, Table]]:
        with self.folder.open(self.files[rank]) as stream:

            def read_at(view: memoryview, offset: int) -> int:
                stream.seek(offset)
                return stream.readinto(view)  # type: ignore[attr-defined]

            file = ShardFile(f"{self.name}/{self.files[rank]}", read_at)
            if rank not in self._tables:
                self._tables[rank] = decode_table(file.read(self._spans[rank]))
            yield file, self._tables[rank]

    def table(self, rank: int) -> Table:
        """Where each shard lies in the file of `rank`."""
        with self._open(rank) as (_, table):
            return table

    def verify(self) -> Iterator[Damaged]:
        """Reads every byte, and yields what is wrong with each file."""
        for rank, name in sorted(self.files.items()):
            try:
                with self._open(rank) as (file, table):
                    file.verify(table.values())
                    last = self._spans.get(rank) or max(table.values())
                    if file.read_at(memoryview(bytearray(1)), last.offset + last.length):
                        raise self.folder.damaged(name, "is longer than it was")
            except Damaged as damage:
                yield damage
