"""Writes a checkpoint's files as DCP lays them out, with a checksum for each chunk.

DCP's own writer keeps no checksums, and does not tell where in its file a tensor's bytes lie.
"""

import io
import json
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import CHUNK, checksum, dtype_named
from trainer.checkpoint.shard_files import Record, Span, Table, encode_table
from trainer.checkpoint.staging import PlannedShard

# A tensor of fewer bytes is saved without the zip archive around it, which takes over a kilobyte.
_SMALL = 1 << 20


class _Sink(io.RawIOBase):
    """A stream for `torch.save` that hashes one archive and notes where its raw values start."""

    def __init__(self, file: BinaryIO, tensor: Tensor, on_chunk: Callable[[], None]) -> None:
        self.file = file
        self.address = tensor.data_ptr()
        self.on_chunk = on_chunk
        self.length = 0
        self.data_offset = None if tensor.numel() else 0
        self.hashes = [xxhash.xxh3_64() for _ in range(max(1, tensor.nbytes // CHUNK))]
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        """Passes `data` on to the file, chunk by chunk. A write error is kept in `error`."""
        rest = np.frombuffer(data, np.uint8)
        if self.data_offset is None and rest.ctypes.data == self.address:
            self.data_offset = self.length
        while len(rest) and not self.error:
            left_in_chunk = CHUNK - self.length % CHUNK
            part = rest[:left_in_chunk]
            rest = rest[left_in_chunk:]
            self.hashes[min(self.length // CHUNK, len(self.hashes) - 1)].update(part.data)
            try:
                self.file.write(part.data)
            except OSError as error:  # Raised through torch's writer, it would lose its reason.
                self.error = error
            self.length += len(part)
            self.on_chunk()
        return len(data)


def write_shards(
    file: BinaryIO, shards: list[tuple[PlannedShard, Tensor]], on_chunk: Callable[[], None]
) -> tuple[Table, Span]:
    """Writes each shard as an archive of its own, then their table. Returns that, and its span."""
    table = {}
    offset = 0
    for planned, tensor in shards:
        sink: Any = _Sink(file, tensor, on_chunk)
        torch.save(tensor, sink, _use_new_zipfile_serialization=not 0 < tensor.nbytes < _SMALL)
        if sink.error:
            raise sink.error
        assert sink.data_offset is not None, "torch.save no longer writes a storage in place"
        checksums = [hasher.hexdigest() for hasher in sink.hashes]
        record = Record(offset, sink.length, sink.data_offset, checksums)
        table[planned.key, planned.shard.offset] = record
        offset += sink.length
    raw = encode_table(table)
    file.write(raw)
    return table, Span(offset, len(raw), checksum(raw))


def index(catalog: Catalog, files: list[tuple]) -> bytes:
    """Returns the contents of `index.json`. A file is its rank, its name and its table's span."""
    listed = json.dumps(files, separators=(",", ":")).encode()
    return b'{"tensors":%b,"files":%b}' % (catalog.encoded, listed)


def dcp_metadata(catalog: Catalog, files: dict[int, str], tables: dict[int, Table]) -> bytes:
    """Returns the contents of `.metadata`, which only stock DCP reads.

    It is a pickle, so Pitstop never parses it.
    """
    tensors: dict[str, Any] = {}
    storage_data = {}
    for key, (dtype, shape) in catalog.tensors.items():
        chunks = []
        for shard, (rank, *_) in catalog.holders(key).items():
            offset = torch.Size(shard.offset)
            chunks.append(metadata.ChunkStorageMetadata(offset, torch.Size(shard.size)))
            record = tables[rank][key, shard.offset]
            storage_data[metadata.MetadataIndex(key, offset)] = filesystem._StorageInfo(
                files[rank], record.offset, record.length
            )
        properties = metadata.TensorProperties(dtype_named(dtype, key))
        tensors[key] = metadata.TensorStorageMetadata(properties, torch.Size(shape), chunks)
    return pickle.dumps(metadata.Metadata(tensors, storage_data=storage_data))
