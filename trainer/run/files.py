"""File operations that a kill at any moment cannot leave half done."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]
_TAIL = 1 << 16


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with contextlib.suppress(OSError, ValueError):
        if path.read_text(encoding="utf-8") == text:  # A restart waits for each flush.
            return
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class JsonLines:
    """An append-only file of JSON objects, with one writer at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Row) -> None:
        # JSON has no NaN.
        finite = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        # Closing after each row is what makes it visible to other NFS clients.
        with self.path.open("a+b") as file:
            _drop_torn_line(file)
            file.write(json.dumps(finite).encode() + b"\n")

    def end(self) -> int:
        """The offset at which the next row will start."""
        with self.path.open("a+b") as file:
            return _drop_torn_line(file)

    def recent(self) -> list[Row]:
        """The whole rows near the end."""
        rows = []
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            for line in file.read().split(b"\n")[bool(start) : -1]:
                with contextlib.suppress(ValueError):
                    rows.append(json.loads(line))
        return rows

    def last(self) -> Row:
        """The last whole row, or an empty one."""
        return [{}, *self.recent()][-1]

    def read(self, offset: int = 0) -> Iterator[tuple[Row, int]]:
        """The whole rows from `offset` on, each with the offset behind it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                try:
                    row = json.loads(line)
                except ValueError:  # A node that loses power can leave zeros in a shared file.
                    continue
                yield row, offset


def _drop_torn_line(file: BinaryIO) -> int:
    """A killed writer's half row would otherwise spoil the row after it too."""
    end = size = file.seek(0, os.SEEK_END)
    while end:
        file.seek(end - 1)
        if file.read(1) == b"\n":
            break
        end -= 1
    if end < size:
        file.truncate(end)
    return end
