"""Arrays in files, joined into one. What is read is checked, so a change or damage never passes.

They are not memory-mapped: a file that shrinks or a mount that fails would then end in SIGBUS.
"""

import bisect
import contextlib
import functools
import os
import resource
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data import cache, checksums, files
from trainer.data.checksums import BLOCK, SUM
from trainer.data.files import File
from trainer.data.remote import RemoteFile, ahead
from trainer.data.remote.node_cache import Range
from trainer.utils.errors import InputError, Stale, Unavailable

# A search reads one in so many values, until it has found their neighbourhood.
_STRIDE = 1024


class FileArray(NamedTuple):
    """Says where in a file a flat array lies, without opening the file."""

    path: File
    offset: int
    length: int
    dtype: np.dtype[Any]
    # The file's size, mtime and ctime when it was checked. A remote one knows its version.
    size: int
    modified: int
    changed: int
    # For a file of the cache, which goes by those: the offset of its checksums, and their seal.
    sums: tuple[int, int] | None = None

    @classmethod
    def of(cls, path: File, dtype: Any, offset: int = 0) -> "FileArray":
        """Describes the array that runs from `offset` to the file's end."""
        if isinstance(path, RemoteFile):
            length = (path.size - offset) // np.dtype(dtype).itemsize
            return cls(path, offset, length, np.dtype(dtype), path.size, 0, 0)
        status = files.stat(path)
        length = (status.st_size - offset) // np.dtype(dtype).itemsize
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return cls(path.absolute(), offset, length, np.dtype(dtype), *stamp)

    @classmethod
    def cached(cls, part: cache.Part, name: str, dtype: Any) -> "FileArray":
        """Describes the array in the file `name` of a part of the cache."""
        folder, summary = part
        return cls.of(folder / name, dtype)._replace(sums=tuple(summary["sums"][name]))

    @property
    def version(self) -> str:
        """What `files.version` gave when the file was checked."""
        return self.path.version if isinstance(self.path, RemoteFile) else str(self.modified)

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The bytes of the file that hold the values from `start` to `stop`."""
        return self.offset + start * self.dtype.itemsize, self.offset + stop * self.dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The values from `start` to `stop` or the array's end. They cannot be written to."""
        stop = self.length if stop is None else min(stop, self.length)
        begin, end = self.span(start, stop)
        if begin >= end:
            return np.zeros(0, self.dtype)
        if isinstance(self.path, RemoteFile):
            return np.frombuffer(ahead.read(Range(self.path, begin, end)), self.dtype)
        try:
            content = self._verified(begin, end) if self.sums else self._unchanged(begin, end)
        except OSError as error:
            _opened.cache_clear()
            kind = Stale if self.sums else Unavailable
            raise kind(f"cannot read {self.path}: {error.strerror}") from None
        return np.frombuffer(content, self.dtype)

    def between(self, low: int, high: int) -> np.ndarray:
        """Of an array that is sorted, the values from `low` up to `high`."""
        value = functools.partial(_value, self)
        places = range(0, self.length, _STRIDE)
        first = last = bisect.bisect_left(places, low, 1, key=value) - 1
        while last + 1 < len(places) and value(places[last + 1]) < high:
            last += 1
        values = self.read(first * _STRIDE, (last + 1) * _STRIDE)
        return values[slice(*values.searchsorted([low, high]))]

    def _unchanged(self, begin: int, end: int) -> bytes:
        """A write changes a file's times before its content, so those are looked at afterwards."""
        file = _opened(self, None)
        content = file.read(begin, end)
        status = os.fstat(file.descriptor)
        # Deleting or replacing the file changes its ctime too, and leaves what is open as it was.
        changed = status.st_ctime_ns if status.st_nlink else self.changed
        stamp = (status.st_size, status.st_mtime_ns, changed)
        if stamp != (self.size, self.modified, self.changed) or len(content) != end - begin:
            raise files.changed(self.path)
        return content

    def _verified(self, begin: int, end: int) -> memoryview:
        assert self.sums and isinstance(self.path, Path)
        offset, seal = self.sums
        first = begin // BLOCK
        last = -(-end // BLOCK)
        content = _opened(self, None).read(first * BLOCK, min(last * BLOCK, self.size))
        sums = _opened(self, checksums.FILE).read(
            offset + first * SUM.itemsize, offset + last * SUM.itemsize
        )
        if len(content) < end - first * BLOCK or checksums.of(content, seal) != sums:
            with contextlib.suppress(OSError):
                os.utime(self.path)  # So that the cache verifies this part.
            raise Stale(f"the cache is damaged in {self.path.parent}; the next start mends it")
        return memoryview(content)[begin - first * BLOCK : end - first * BLOCK]


@functools.lru_cache(16_384)  # All searches in an array begin at the same few places.
def _value(array: FileArray, place: int) -> int:
    return int(array.read(place, place + 1)[0])


class _OpenFile:
    """A file that stays open for as long as it is referred to."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        # Otherwise each sample would pull in what follows it.
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, begin: int, end: int) -> bytes:
        content = os.pread(self.descriptor, end - begin, begin)
        # One call reads at most 2 GiB.
        if 0 < len(content) < end - begin:
            return content + self.read(begin + len(content), end)
        return content


@functools.lru_cache(min(16_384, max(64, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)))
def _opened(array: FileArray, sibling: str | None) -> _OpenFile:
    assert isinstance(array.path, Path)
    return _OpenFile(array.path.with_name(sibling) if sibling else array.path)


class Stream:
    """Reads several `FileArray`s as one array, and checks that each value is below `limit`.

    It holds no open file itself, so it can be pickled.
    """

    def __init__(self, shards: list[FileArray], limit: int) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self.limit = limit
        self.edges = np.cumsum([0, *(shard.length for shard in self.shards)])
        self.is_remote = any(isinstance(shard.path, RemoteFile) for shard in self.shards)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def rows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`width` values from each start, as int64, and zeros past the end."""
        rows = np.zeros((len(starts), width), np.int64)
        for row, column, shard, start, stop in self._pieces(starts, width):
            rows[row, column : column + stop - start] = shard.read(start, stop)
        # As unsigned, a negative value is a large one.
        if rows.view(np.uint64).max() >= self.limit:
            row, column = np.argwhere(rows.view(np.uint64) >= self.limit)[0]
            number = int(self.edges.searchsorted(starts[row] + column, "right")) - 1
            raise InputError(
                f"{self.shards[number].path}: token {starts[row] + column - self.edges[number]:,} "
                f"is {rows[row, column]}, beyond the vocabulary of {self.limit}; "
                "check data.vocab_size and the tokenizer"
            )
        return rows

    def ranges(self, starts: np.ndarray, width: int) -> list[Range]:
        """What `rows` reads of remote files."""
        return [
            Range(shard.path, *shard.span(start, stop))
            for _, _, shard, start, stop in self._pieces(starts, width)
            if isinstance(shard.path, RemoteFile)
        ]

    def _pieces(
        self, starts: np.ndarray, width: int
    ) -> Iterator[tuple[int, int, FileArray, int, int]]:
        """Each part of a row that lies in one shard: its row and column, and its place there."""
        numbers = self.edges.searchsorted(starts, "right") - 1
        places = zip(numbers.tolist(), (starts - self.edges[numbers]).tolist(), strict=True)
        for row, (number, start) in enumerate(places):
            column = 0
            while column < width and number < len(self.shards):
                shard = self.shards[number]
                stop = min(start + width - column, shard.length)
                yield row, column, shard, start, stop
                column += stop - start
                number, start = number + 1, 0
