"""Reads the shards that one rank has stored, in a file or a snapshot. Each byte is verified."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.checkpoint.format import CHUNK, Damaged, checksum
from trainer.distributed.shards import TensorShard

# How many bytes of a shard are read at a time.
_SLAB = 8 * CHUNK


class Record(NamedTuple):
    """Where a shard lies within a file."""

    offset: int
    length: int
    # Where the raw values start, counted from `offset`.
    data_offset: int
    # One for each `CHUNK` bytes. The last chunk also takes the remainder, so that no chunk holds
    # only the headers of a `torch.save` archive.
    checksums: list[str]


class Span(NamedTuple):
    """A stretch of a file, with its checksum."""

    offset: int
    length: int
    checksum: str


# The records of one file, by a tensor's key and the offset of its shard.
Table = dict[tuple[str, tuple[int, ...]], Record]


def encode_table(table: Table) -> bytes:
    """Returns a table as JSON. The order of a row's fields is part of the checkpoint format."""
    rows = [[*name, *record] for name, record in table.items()]
    return json.dumps(rows, separators=(",", ":")).encode()


def decode_table(raw: bytes) -> Table:
    """Parses what `encode_table` gave."""
    return {(key, tuple(offset)): Record(*record) for key, offset, *record in json.loads(raw)}


def chunk_edges(length: int, count: int, first: int, last: int) -> list[int]:
    """Where the chunks `first` to `last` begin and end, among the `count` of `length` bytes."""
    edges = [chunk * CHUNK for chunk in range(first, last + 1)]
    return [*edges, (last + 1) * CHUNK if last + 1 < count else length]


class ShardFile:
    """One rank's stored shards."""

    def __init__(self, name: str, read_at: Callable[[memoryview, int], int]) -> None:
        """`read_at` fills a view from an offset on, and returns how many bytes there were."""
        self.name = name
        self.read_at = read_at
        self._scratch = bytearray()

    def read(self, span: Span) -> bytes:
        """Returns the bytes of `span`."""
        raw = bytearray(span.length)
        self._fill(memoryview(raw), span.offset, span.checksum)
        return bytes(raw)

    def copy(
        self,
        record: Record,
        shard: TensorShard,
        dtype: torch.dtype,
        slices: tuple[slice, ...],
        target: Tensor,
    ) -> None:
        """Copies the part `slices` of a shard, a few rows at a time so that memory is bounded."""
        if not shard.numel:
            self._load(record, 0, 1)
            return
        row_bytes = math.prod(shard.size[1:]) * dtype.itemsize
        start = record.data_offset + (slices[0].start * row_bytes if slices else 0)
        for rows in torch.atleast_1d(target).split(max(1, _SLAB // row_bytes)):
            stop = start + len(rows) * row_bytes
            offset = self._load(record, start, stop)
            source = tensor_at(self._scratch, offset, [len(rows), *shard.size[1:]], dtype)
            rows.copy_(source[(slice(None), *slices[1:])])
            start = stop

    def verify(self, records: Iterable[Record]) -> None:
        """Reads every byte of these records, and raises `Damaged` at the first wrong one."""
        for record in sorted(records):
            for chunk in range(len(record.checksums)):
                self._load(record, chunk * CHUNK, chunk * CHUNK + 1)

    def _load(self, record: Record, start: int, stop: int) -> int:
        """Reads and verifies the chunks that cover the bytes `start` to `stop` of a record.

        They go into the scratch buffer, and the result is the position of `start` there.
        """
        count = len(record.checksums)
        first = min(count - 1, start // CHUNK)
        last = min(count - 1, (stop - 1) // CHUNK)
        edges = chunk_edges(record.length, count, first, last)
        if len(self._scratch) < edges[-1] - edges[0]:
            self._scratch = bytearray(edges[-1] - edges[0])
        for chunk, (begin, end) in enumerate(itertools.pairwise(edges), start=first):
            view = memoryview(self._scratch)[begin - edges[0] : end - edges[0]]
            self._fill(view, record.offset + begin, record.checksums[chunk])
        return start - edges[0]

    def _fill(self, view: memoryview, offset: int, expected: str) -> None:
        if self.read_at(view, offset) < len(view):
            raise Damaged(f"{self.name} is cut short")
        if checksum(view) != expected:
            raise Damaged(f"{self.name} does not match its checksum near byte {offset}")


def tensor_at(memory: Any, offset: int, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor that views `memory` from `offset`, with just its own bytes as storage."""
    if not (count := math.prod(size)):
        return torch.empty(size, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(size)
