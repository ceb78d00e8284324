"""Shuffles, tokenises and packs records as training goes.

The data is cut into splits, which each epoch deals out to a fixed number of lanes. A lane reads its
splits in parts, and the next part of every lane makes a pool, whose samples are shuffled together.
None of that knows of ranks. Each lane is tokenised by a worker of one rank, and its parts reach the
others through the run directory, so a byte is fetched and tokenised once under any layout.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


@dataclass
class Reading:
    """What a reader of one split is asked for, and how it says where it stands."""

    # The fields that matter, if known.
    fields: list[str] | None = None
    # How many records to pass over. With a `state`, the reader goes there instead.
    skip: int = 0
    state: Any = None
    # How many bytes are worth fetching at once.
    buffer: int = 1 << 15
    # A reader that can seek sets it, to give the state behind the last record that it has yielded.
    tell: Callable[[], Any] = field(default=lambda: None)


class Splits(Protocol):
    """A data set as numbered pieces that can be read independently. Some may be empty."""

    # The size in bytes, and a cache key that changes with the content, where those are known.
    size: int | None
    stamp: Any
    # As `DataInfo.files`.
    digests: dict[str, str]
    # The type of a record.
    record: Any
    # Whether one pass may give a record several times.
    repeats: bool

    def __len__(self) -> int: ...

    def rows(self, number: int, reading: Reading) -> Iterator[tuple[str, Any]]:
        """Yields where each record of a split is, with the record or a `BrokenRecord`."""

    def name(self, number: int) -> str:
        """What messages call a split."""

    def require_unchanged(self, number: int) -> None:
        """Raises `Stale` if what has been read of a split may not be what the run began with."""

    def patiently(self, read: Callable[[], T]) -> T:
        """Calls `read`, which reads some rows and may be called again, through an outage."""
