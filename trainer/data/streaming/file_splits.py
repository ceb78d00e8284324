"""A stream's files, each cut into one split or more."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from trainer.data import LoadContext, files
from trainer.data.files import File
from trainer.data.streaming import Reading

T = TypeVar("T")
# Takes a file, the number of one of its splits and how many it has. The rest is `Splits.rows`.
SplitReader = Callable[[File, int, int, Reading], Iterator[tuple[str, Any]]]


class FileSplits:
    """The `Splits` of these files. `counts` takes their sizes, and says how many each one has."""

    record = dict
    repeats = False

    def __init__(
        self,
        found: Sequence[File],
        counts: Callable[[list[int]], list[int]],
        read: SplitReader,
        load_context: LoadContext,
    ) -> None:
        self._files = found
        self._read = read
        self.stamp = list(map(files.stamp, found))
        sizes = [size for _, size, *_ in self.stamp]
        self._edges = np.cumsum([0, *(max(1, count) for count in counts(sizes))])
        self.size: int | None = sum(sizes)
        versions = [f"{size}@{version}" for _, size, version, *_ in self.stamp]
        self.digests = dict(zip(files.names(found), versions, strict=True))
        load_context.versions.update(zip(map(str, found), versions, strict=True))

    def __len__(self) -> int:
        return int(self._edges[-1])

    def rows(self, number: int, reading: Reading) -> Iterator[tuple[str, Any]]:
        """As `Splits.rows`."""
        self.require_unchanged(number)
        index = self._index(number)
        first, end = self._edges[index : index + 2].tolist()
        return self._read(self._files[index], number - first, end - first, reading)

    def name(self, number: int) -> str:
        """The split's file."""
        return str(self._files[self._index(number)])

    def require_unchanged(self, number: int) -> None:
        """Looks at a local file. Each request for a remote one has done so already."""
        index = self._index(number)
        if files.stamp(self._files[index]) != self.stamp[index]:
            raise files.changed(self._files[index])

    def patiently(self, read: Callable[[], T]) -> T:
        """Each request is retried by itself."""
        return read()

    def _index(self, number: int) -> int:
        return int(self._edges.searchsorted(number, "right")) - 1
