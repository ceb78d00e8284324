"""Files of JSON records that a kill at any moment leaves readable."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]


_TAIL = 1 << 16


def to_json(value: Any) -> str:
    """Serialises `value` as strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def known_fields(schema: Any, stored: Row) -> Row:
    """The entries of `stored` that are fields of the dataclass `schema`.

    This lets a record gain a field, with a default, while older and newer records still open.
    """
    return {key: value for key, value in stored.items() if key in schema.__dataclass_fields__}


class JsonLines:
    """An append-only file of JSON objects, with one writer at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Row) -> None:
        """Appends one row, after removing any half row that a killed writer left."""
        # Closing after each row is what makes it visible to other NFS clients.
        with self.path.open("a+b") as file:
            _drop_torn_line(file)
            file.write(to_json(row).encode() + b"\n")

    def end(self) -> int:
        """The offset at which the next row will start."""
        with self.path.open("a+b") as file:
            return _drop_torn_line(file)

    def size(self) -> int:
        """The file's length, for a reader, or 0 if there is no file."""
        with contextlib.suppress(FileNotFoundError):
            return self.path.stat().st_size
        return 0

    def recent(self, tail: int = _TAIL) -> list[Row]:
        """The whole rows in the last `tail` bytes. It looks further back if there are none."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - tail))
            *lines, _unfinished = file.read().split(b"\n")
            rows = _parsed(lines[1:] if start else lines)  # A seek may land inside a row.
            return rows if rows or not start else self.recent(8 * tail)
        return []

    def spread(self, most: int) -> list[Row]:
        """Up to `most` rows, evenly spaced through the file, without reading the others."""
        lines = {}
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for number in range(most):
                if file.seek(size * number // most):
                    file.readline()
                start = file.tell()
                lines[start] = file.readline()
        return _parsed([line for line in lines.values() if line.endswith(b"\n")])

    def last(self) -> Row:
        """The last whole row, or an empty one."""
        rows = self.recent()
        return rows[-1] if rows else {}

    def having(self, key: str) -> Iterator[Row]:
        """The rows that have `key`. The others are not parsed, which makes it quick."""
        quoted = json.dumps(key).encode()
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                if quoted in line and line.endswith(b"\n"):
                    yield from (row for row in _parsed([line]) if key in row)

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
                for row in _parsed([line]):
                    yield row, offset


def _parsed(lines: list[bytes]) -> list[Row]:
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:  # A node that loses power can leave zeros in a shared file.
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows


def _drop_torn_line(file: BinaryIO) -> int:
    """Cuts off a killed writer's half row, which would spoil the next, and returns the new size."""
    size = file.seek(0, os.SEEK_END)
    end = size
    while end:
        file.seek(end - 1)
        if file.read(1) == b"\n":
            break
        end -= 1
    if end < size:
        file.truncate(end)
    return end


def has_evaluation(scores: Row) -> bool:
    """Whether a step's logged values include those of an evaluation."""
    return any(name.partition("/")[0] == "val_count" for name in scores)


def is_training_row(row: Row) -> bool:
    """Whether it is the row of a step. A script need not log a `loss`."""
    return "loss" in row or "attempt" in row
