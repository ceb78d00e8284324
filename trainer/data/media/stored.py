"""Records as the cache holds them: their texts, and where their media are, still encoded."""

import contextlib
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trainer.data import cache, files, holdout
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.files import File
from trainer.data.media import items
from trainer.data.media.items import AUDIO, IMAGE, Item
from trainer.data.remote import RemoteFile, ahead
from trainer.data.remote.node_cache import Range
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

    def __init__(self, folder: Path, stack: contextlib.ExitStack, root: File) -> None:
        self._root = root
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
        size = files.size(item)
        self.digest.update(f"{item.name} {size}".encode(errors="surrogateescape"))
        if isinstance(item, RemoteFile):  # Relative, since the root has the credentials.
            return [posixpath.relpath(item.url, str(self._root)), size, item.version]
        return [str(item), size, files.stat(item).st_mtime_ns]

    def _append(self, content: bytes) -> list[int]:
        start = self._content.tell()
        return [start, start + self._content.write(content)]


@dataclass(frozen=True)
class Examples:
    """Some of the records in some parts of the cache."""

    contents: list[FileArray]
    # For each part, what comes before a record's number in a message.
    places: list[str]
    # For each part, the folder of its remote media.
    roots: list[File]
    # Where each part's records begin, and the `index` of them all.
    firsts: np.ndarray
    index: np.ndarray
    rows: holdout.Subset

    @classmethod
    def of(cls, parts: list[cache.Part], places: list[str], roots: list[File]) -> "Examples":
        """All records of the parts."""
        contents, indices = (
            [FileArray.cached(part, name, dtype) for part in parts]
            for name, dtype in _FILES.items()
        )
        firsts = np.cumsum([0, *(one.length // _WIDTH for one in indices)])
        index = np.concatenate([one.read() for one in indices]).reshape(-1, _WIDTH)
        return cls(contents, places, roots, firsts, index, holdout.Subset.whole(len(index)))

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

    @property
    def remote_ranges(self) -> ahead.RangesOf | None:
        """What `decoded` reads of a store, if any media may lie in one."""

        def ranges(indices: np.ndarray, _: int) -> list[Range]:
            return [
                wanted
                for part, (_, _, places) in map(self._record, indices.tolist())
                for given in places.values()
                for place in given
                if (wanted := _range(self.roots[part], place))
            ]

        return ranges if any(isinstance(root, RemoteFile) for root in self.roots) else None

    def _record(self, index: int) -> tuple[int, list[Any]]:
        """A record's part, and its line, texts and media as `Writer` has stored them."""
        row = self.rows[index]
        part = int(self.firsts.searchsorted(row, "right")) - 1
        return part, json.loads(self.contents[part].read(*self.index[row, :2].tolist()).tobytes())

    def decoded(self, index: int, rate: int) -> Example:
        """Reads a record, and decodes its media."""
        part, (line, texts, places) = self._record(index)
        content, root = self.contents[part], self.roots[part]
        place = f"{self.places[part]} {line}"
        with naming(place):
            media = {
                kind: [items.decode(kind, _item(content, root, one), rate) for one in given]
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


def _range(root: File, place: list[Any]) -> Range | None:
    """All of a remote item. Only such a one has a version that is text."""
    if not (isinstance(root, RemoteFile) and isinstance(place[-1], str)):
        return None
    name, size, version = place
    return Range(replace(root / name, size=size, version=version), 0, size)


def _item(content: FileArray, root: File, place: list[Any]) -> Item:
    if wanted := _range(root, place):
        return ahead.read(wanted)
    if not isinstance(place[0], str):
        return content.read(*place).tobytes()
    file = Path(place[0])
    status = files.stat(file)
    if [status.st_size, status.st_mtime_ns] != place[1:]:
        raise files.changed(file)
    return file
