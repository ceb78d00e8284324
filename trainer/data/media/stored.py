"""Records as the cache holds them: their texts, and where their media are, still encoded."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trainer.data import cache, files, holdout
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.media import items
from trainer.data.media.items import AUDIO, IMAGE, Item
from trainer.data.text.stream import FileArray
from trainer.data.text.tokenizers import MarkedTexts

# `content` has each record as JSON, behind the media that it has brought as bytes.
_FILES = {"content": "u1", "index": "<i8"}
# Of each record, `index` has where its JSON begins and ends, and its `Sizes`.
_WIDTH = 6


class Sizes(NamedTuple):
    """About how many tokens a record has, in all and before its first answer, and its media."""

    tokens: int
    prompt: int
    images: int
    clips: int


class Example(NamedTuple):
    """A record that has been read back."""

    # Names it in a message.
    place: str
    texts: MarkedTexts
    media: dict[str, list[Any]]


class Writer:
    """Writes the records of one part of the cache."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._content, self._index = (stack.enter_context((folder / n).open("wb")) for n in _FILES)
        # It leaves out where the files are, so that they may move.
        self.digest = xxhash.xxh3_128()

    def add(
        self, line: int, texts: MarkedTexts, media: dict[str, list[Item]], sizes: Sizes
    ) -> None:
        """Appends a record."""
        places = {kind: list(map(self._place, given)) for kind, given in media.items()}
        self.digest.update(json.dumps(texts).encode())
        span = self._append(json.dumps([line, texts, places]).encode())
        self._index.write(np.array([*span, *sizes], _FILES["index"]).data)

    def _place(self, item: Item) -> list[Any]:
        if isinstance(item, bytes):
            self.digest.update(item)
            return self._append(item)
        status = files.stat(item)
        self.digest.update(f"{item.name} {status.st_size}".encode(errors="surrogateescape"))
        return [str(item), status.st_size, status.st_mtime_ns]

    def _append(self, content: bytes) -> list[int]:
        start = self._content.tell()
        return [start, start + self._content.write(content)]


@dataclass(frozen=True)
class Examples:
    """Some of the records in some parts of the cache."""

    contents: list[FileArray]
    # For each part, what comes before a record's number in a message.
    places: list[str]
    # Where each part's records begin, and the `index` of them all.
    firsts: np.ndarray
    index: np.ndarray
    rows: holdout.Subset

    @classmethod
    def of(cls, parts: list[cache.Part], places: list[str]) -> "Examples":
        """All records of the parts."""
        contents, indices = (
            [FileArray.cached(part, name, dtype) for part in parts]
            for name, dtype in _FILES.items()
        )
        firsts = np.cumsum([0, *(one.length // _WIDTH for one in indices)])
        index = np.concatenate([one.read() for one in indices]).reshape(-1, _WIDTH)
        return cls(contents, places, firsts, index, holdout.Subset.whole(len(index)))

    def __len__(self) -> int:
        return len(self.rows)

    def sizes(self, indices: np.ndarray | None = None) -> Any:
        """The `Sizes` of these records, or of all, with an array in each field."""
        rows = self.rows.numbers() if indices is None else self.rows[indices]
        return Sizes(*self.index[rows, 2:].T)

    def counts(self, indices: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """For each kind of media, how many items each of these records has."""
        sizes = self.sizes(indices)
        return {IMAGE: sizes.images, AUDIO: sizes.clips}

    def kinds(self, indices: np.ndarray | None = None) -> frozenset[str]:
        """The kinds of media that any of these records has."""
        return frozenset(kind for kind, counts in self.counts(indices).items() if counts.any())

    def decoded(self, index: int, rate: int) -> Example:
        """Reads a record, and decodes its media."""
        row = self.rows[index]
        part = int(self.firsts.searchsorted(row, "right")) - 1
        content = self.contents[part]
        line, texts, places = json.loads(content.read(*self.index[row, :2].tolist()).tobytes())
        place = f"{self.places[part]} {line}"
        with naming(place):
            media = {
                kind: [items.decode(kind, _item(content, one), rate) for one in given]
                for kind, given in places.items()
            }
        return Example(place, texts, media)


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Ends the run, with the record's place, if the block finds it broken."""
    try:
        yield
    except BrokenRecord as error:
        SkipReport(skip=False).add(place, error)


def _item(content: FileArray, place: list[Any]) -> Item:
    if not isinstance(place[0], str):
        return content.read(*place).tobytes()
    file = Path(place[0])
    status = files.stat(file)
    if [status.st_size, status.st_mtime_ns] != place[1:]:
        raise files.changed(file)
    return file
