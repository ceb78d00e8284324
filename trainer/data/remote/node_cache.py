"""Keeps the ranges that a node has fetched, for its other ranks and for later.

The cache is one sparse file of fixed size. A hash of its name gives each range a slot, where it
replaces what lay there, behind a checksum that is seeded with that name. So there is no index to
keep sound: what is overwritten, torn by a kill or damaged fails its checksum and is fetched again.
"""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from trainer.data import cache, waiting
from trainer.data.remote.file import RemoteFile
from trainer.utils.errors import Unavailable

# A small file may be kept in blocks, which then serve any range within them.
_BLOCK = 1 << 17
_LARGEST_IN_BLOCKS = 1 << 28
_NAME = 16
_HEADER = _NAME + 8
# For how long a range is left to another process, which may be frozen.
_PATIENCE = 2.0


class Range(NamedTuple):
    """The bytes of an object from `begin` up to `end`."""

    file: RemoteFile
    begin: int
    end: int


def blocks(file: RemoteFile, begin: int, end: int) -> list[Range]:
    """The blocks that hold a range."""
    starts = range(begin - begin % _BLOCK, end, _BLOCK)
    return [Range(file, start, min(start + _BLOCK, file.size)) for start in starts]


def read(wanted: Range) -> bytes:
    """The range, from the cache or else from the store. One process of a node fetches it."""
    file, begin, end = wanted
    slot = _Slot(wanted)
    if content := slot.get() or _from_blocks(wanted):
        return content
    with slot.claimed():
        if not (content := slot.get()):
            slot.put(content := file.read(begin, end))
    return content


def _from_blocks(wanted: Range) -> bytes | None:
    if wanted.file.size > _LARGEST_IN_BLOCKS:
        return None
    found = []
    for block in blocks(*wanted):
        if not (content := _Slot(block).get()):
            return None
        found.append(content[max(0, wanted.begin - block.begin) : wanted.end - block.begin])
    return b"".join(found)


class _Slot:
    """The place of one range. A disk that is full or fails only makes the cache miss."""

    def __init__(self, wanted: Range) -> None:
        file, begin, end = wanted
        name = ascii([file.url, file.size, file.version, begin, end])
        self._name = xxhash.xxh3_128_digest(name.encode())
        self._size = end - begin
        capacity = int(file.access.node_cache_gib * 2**30)
        slots = capacity // (_HEADER + self._size)
        self._descriptor = _opened(file.access.node_cache, capacity) if slots else None
        self._offset = int.from_bytes(self._name) % max(1, slots) * (_HEADER + self._size)

    def _header(self, content: bytes) -> bytes:
        return self._name + xxhash.xxh3_64_digest(content, int.from_bytes(self._name[:8]))

    def get(self) -> bytes | None:
        if self._descriptor is None:
            return None
        with contextlib.suppress(OSError):
            header = os.pread(self._descriptor, _HEADER, self._offset)
            if header.startswith(self._name):
                content = os.pread(self._descriptor, self._size, self._offset + _HEADER)
                return content if header == self._header(content) else None
        return None

    def put(self, content: bytes) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, self._header(content) + content, self._offset)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Waits while another process fetches the range. The system frees a dead one's lock."""
        deadline = time.monotonic() + _PATIENCE
        while not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB) and time.monotonic() < deadline:
            waiting.still_waiting()
            time.sleep(0.02)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> bool:
        """False if another process holds the lock."""
        try:
            if self._descriptor is not None:
                fcntl.lockf(self._descriptor, operation, 1, self._offset)
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True


@functools.cache
def _opened(folder: str | None, capacity: int) -> int | None:
    """The cache's file. It stays open, because closing it would drop this process's locks."""
    if not (root := Path(folder).expanduser() if folder else cache.private_folder()):
        return None
    path = root / f"ranges-{os.getuid()}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        status = os.fstat(descriptor)
        if status.st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        if status.st_size > capacity:
            os.ftruncate(descriptor, capacity)
    except OSError as error:
        raise Unavailable(
            f"cannot use {path}: {error.strerror}; set data.node_cache, or data.node_cache_gib=0"
        ) from None
    return descriptor
