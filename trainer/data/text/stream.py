"""Arrays in files, memory-mapped and joined into one."""

import functools
import mmap
import os
import resource
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.data import files
from trainer.utils.errors import InputError, Unavailable


class FileArray(NamedTuple):
    """Says where in a file a flat array lies, without opening the file."""

    path: Path
    offset: int
    length: int
    dtype: str
    # The file's size and time when it was checked.
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, dtype: str, offset: int = 0) -> "FileArray":
        """Describes the array that runs from `offset` to the file's end."""
        status = files.stat(path)
        length = (status.st_size - offset) // np.dtype(dtype).itemsize
        return cls(path.absolute(), offset, length, dtype, status.st_size, status.st_mtime_ns)


# Each mapping holds a file descriptor, so the process's limit on those bounds the cache.
@functools.lru_cache(min(16_384, max(64, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)))
def mapped(shard: FileArray) -> np.ndarray:
    """Memory-maps an array, and refuses a file that has changed since it was checked."""
    try:
        with shard.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (shard.size, shard.modified):
                raise InputError(f"{shard.path} has changed since this launch began")
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Unavailable(f"cannot read {shard.path}: {error.strerror}") from None
    # Otherwise each sample would pull in the megabytes around it.
    memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, shard.dtype, shard.length, shard.offset)


class Stream:
    """Reads several `FileArray`s as one array, and checks that each value is below `limit`.

    It holds no mapping itself, so it can be pickled.
    """

    def __init__(self, shards: list[FileArray], limit: int) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self.limit = limit
        self.edges = np.cumsum([0, *(shard.length for shard in self.shards)])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def rows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`width` values from each start, as int64, and zeros past the end."""
        rows = np.zeros((len(starts), width), np.int64)
        numbers = self.edges.searchsorted(starts, "right") - 1
        places = zip(rows, numbers.tolist(), (starts - self.edges[numbers]).tolist(), strict=True)
        for row, number, start in places:
            while len(values := mapped(self.shards[number])[start : start + len(row)]) < len(row):
                row[: len(values)] = values
                row = row[len(values) :]
                number = number + 1
                start = 0
                if number == len(self.shards):
                    break
            else:
                row[:] = values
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
