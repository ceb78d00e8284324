"""A lane's tokenised parts, and the files in which they reach all ranks."""

import contextlib
import json
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trainer.data.waiting import still_waiting
from trainer.utils.errors import InputError

# A token is stored with two flags: whether it is learnt, and whether it begins a document.
TOKEN = np.dtype("<u4")
LEARNT = np.uint32(1 << 31)
BEGINS = np.uint32(1 << 30)
ID = np.uint32((1 << 30) - 1)


class Cursor(NamedTuple):
    """Where a lane stands before one of its parts. Checkpoints store it, as a list."""

    part: int = 0
    epoch: int = 0
    # Which of the lane's splits comes next, and how many of that one's records have been read.
    split: int = 0
    done: int = 0
    # A digest of the next record, and the reader's own state if it has one.
    digest: str = ""
    state: Any = None
    # Since the run began: the records that gave tokens, the broken ones, and those that were cut.
    records: int = 0
    skipped: int = 0
    cut: int = 0


class Part(NamedTuple):
    """The shuffled documents of a lane, up to `after`."""

    tokens: np.ndarray
    after: Cursor
    # As in a `SkipReport`.
    first_broken: str
    ignored: list[str]
    # Set in place of all that if the lane cannot go on, so that all ranks learn of it at one step.
    refusal: str = ""


class Refused(InputError):
    """A stream cannot go on. All ranks raise it together, between two steps."""


def flagged(runs: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray | None]]) -> np.ndarray:
    """Joins what `writer.tokenised` yields into one array of `TOKEN`s."""
    arrays = [np.zeros(0, TOKEN)]
    edges = [np.zeros(1, np.int64)]
    count = 0
    for tokens, ends, mask in runs:
        arrays.append(tokens.astype(TOKEN) | (LEARNT if mask is None else mask * LEARNT))
        edges.append(count + ends)
        count += len(tokens)
        still_waiting()
    joined = np.concatenate(arrays, dtype=TOKEN)
    starts = np.concatenate(edges)
    joined[starts[starts < count]] |= BEGINS
    return joined


def edges_of(tokens: np.ndarray) -> np.ndarray:
    """Where each document begins, and where the last ends."""
    return np.append(np.flatnonzero(tokens & BEGINS), len(tokens))


class PartFiles:
    """The folder of one stream's parts. Any of them can be made again, so none is flushed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, lane: int, number: int, part: Part) -> None:
        """Stores a part, which appears whole or not at all."""
        content = json.dumps(part[1:]).encode() + b"\n" + part.tokens.tobytes()
        draft = self.folder / f"{lane}-{number}.{secrets.token_hex(8)}"
        draft.write_bytes(xxhash.xxh3_64_digest(content) + content)
        draft.replace(draft.with_suffix(""))

    def read(self, lane: int, number: int) -> Part | None:
        """The part, or None if it is missing or damaged."""
        with contextlib.suppress(FileNotFoundError):
            stored = (self.folder / f"{lane}-{number}").read_bytes()
            if xxhash.xxh3_64_digest(stored[8:]) == stored[:8]:
                header, _, tokens = stored[8:].partition(b"\n")
                after, *report = json.loads(header)
                return Part(np.frombuffer(tokens, TOKEN), Cursor(*after), *report)
        return None

    def newest(self, lane: int) -> int:
        """The number of a lane's latest part. The listing also refreshes an NFS client's view."""
        names = (file.name.partition("-") for file in self.folder.iterdir())
        return max((int(n) for its, _, n in names if its == str(lane) and n.isdigit()), default=-1)

    def remove(self, lane: int, numbers: range) -> None:
        """Deletes these parts of a lane."""
        for number in numbers:
            (self.folder / f"{lane}-{number}").unlink(missing_ok=True)

    def take_over(self, lane: int, cursor: Cursor) -> Cursor:
        """Keeps the sound parts that follow `cursor`, deletes the others, and gives their end."""
        kept = set()
        while (part := self.read(lane, cursor.part)) and not part.refusal:
            kept.add(f"{lane}-{cursor.part}")
            cursor = part.after
        for file in self.folder.glob(f"{lane}-*"):
            if file.name not in kept:
                file.unlink(missing_ok=True)
        return cursor
