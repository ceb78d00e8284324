"""What the formats that need tokenising share. Each only has to give `DocumentSource`s."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.files import File
from trainer.data.text.tokenizers import Tokenizer

# A document is a series of segments: text or tokens, each with whether the model is to learn it.
Document = Iterable[tuple[str | np.ndarray, bool]]


@dataclass(frozen=True)
class ReadContext:
    """What a `DocumentSource` is given while it reads."""

    tokenizer: Tokenizer
    skip_report: SkipReport
    # Takes how much of the source's `size` has been read so far.
    on_progress: Callable[[int], None]


@dataclass(frozen=True)
class DocumentSource:
    """A file, or a range of a table's rows, from which documents are read."""

    name: str
    # Changes whenever its content does.
    stamp: Any
    size: int
    read: Callable[[ReadContext], Iterator[Document]]


@dataclass(frozen=True)
class Table:
    """A file, or a range of a data set's rows, from which records are read."""

    name: str
    # Changes whenever its content does.
    stamp: Any
    size: int
    # What comes before a record's number in a message.
    place: str
    # Takes the fields that matter, if known, and a progress callback. Yields each record's number
    # with the record, or with a `BrokenRecord`.
    rows: Callable[[list[str] | None, Callable[[int], None]], Iterator[tuple[int, Any]]]
    # The names of the classes, for each field that numbers them and declares their names.
    class_names: dict[str, list[str]] = field(default_factory=dict)
    # Where the relative paths of its media begin.
    folder: File = Path()

    def convert(
        self,
        make: Callable[[Any], Any],
        report: SkipReport,
        on_progress: Callable[[int], None],
        fields: list[str] | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Yields each record's number and what `make` makes of it. Broken ones go to `report`."""
        for number, record in self.rows(fields, on_progress):
            try:
                if isinstance(record, BrokenRecord):
                    raise record
                yield number, make(record)
            except BrokenRecord as error:
                report.add(f"{self.place} {number}", error)
