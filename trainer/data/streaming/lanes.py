"""Reads a lane's records part by part, from any cursor, and tokenises them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trainer.data.batching.order import SampleOrder
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.streaming import Reading, Splits, parts
from trainer.data.streaming.parts import Cursor, Part
from trainer.data.text import tokenizers, writer
from trainer.data.text.documents import Document
from trainer.data.text.records import RecordReader
from trainer.utils.errors import InputError, Unavailable
from trainer.utils.seeds import derive_seed

# A run's first parts are smaller, by so many halvings at first, so that its first step comes soon.
_RAMP = 3
# What a record counts for in a part's size, besides its text.
_RECORD_SIZE = 16


@dataclass
class Plan:
    """All that decides a stream's samples, but for the seed."""

    splits: Splits
    reader: RecordReader
    tokenizer_state: dict[str, str]
    lanes: int
    pool_size: int
    # The records for validation: by their split and number, or by digest if the splits repeat any.
    held_out: set[Any]
    context: int
    packing: str
    keeps_documents_apart: bool
    skip_broken: bool
    # What the user has been told is ignored, as in a `SkipReport`.
    ignored: set[str]

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """After a restart only the workers load it, while the ranks train on what is ready."""
        return tokenizers.restore(self.tokenizer_state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}


class Documents(NamedTuple):
    """The documents of a part that has yet to be tokenised."""

    after: Cursor
    report: SkipReport
    documents: list[Document]


class _Row(NamedTuple):
    split: int
    done: int
    where: str
    record: Any
    is_held_out: bool


class Lane:
    """One lane, from `cursor` on."""

    def __init__(self, plan: Plan, seed: int, number: int, cursor: Cursor) -> None:
        self.plan = plan
        self.seed = seed
        self.number = number
        self.cursor = cursor
        self._reading = Reading()
        self._split = 0
        self._rows: Iterator[_Row] | None = None
        self._next: _Row | None = None

    def read(self) -> Documents:
        """Reads the next part."""
        return self.plan.splits.patiently(self._read)

    def _read(self) -> Documents:
        """After an error, another call begins the same part again."""
        rows, self._rows = self._rows or self._seek(), None
        plan = self.plan
        cursor = self.cursor
        report = SkipReport(plan.skip_broken)
        make = plan.reader.builder(plan.tokenizer, report)
        left = plan.pool_size // plan.lanes >> max(0, _RAMP - cursor.part) or 1
        documents = []
        state = None
        while left > 0 and (row := self._next):
            if not row.is_held_out:
                documents.append(_document(row, make, report))
                left -= _RECORD_SIZE + sum(len(content) for content, _ in documents[-1])
            state = self._reading.tell() if left <= 0 else None
            self._next = next(rows, None)
        plan.splits.require_unchanged(self._split)
        if row := self._next:
            state = state if row.done else None
            place = (cursor.epoch, row.split, row.done, digest_of(row.record, plan.reader), state)
            self._rows = rows
        else:
            place = (cursor.epoch + 1, 0, 0, "", None)
        self.cursor = Cursor(cursor.part + 1, *place)
        return Documents(self.cursor, report, documents)

    def tokenise(self, batch: Documents, earlier: Cursor) -> Part:
        """Shuffles and tokenises what `read` gave. Its counts go on from those of `earlier`."""
        plan = self.plan
        order = shuffled(len(batch.documents), self.seed, self.number, earlier.part)
        documents = (batch.documents[number] for number in order)
        tokens = parts.flagged(writer.tokenised(documents, plan.tokenizer, plan.reader.form.kind))
        lengths = np.diff(parts.edges_of(tokens))
        cut = 0 if plan.packing == "concat" else int((lengths > plan.context + 1).sum())
        after = batch.after._replace(
            records=earlier.records + len(lengths),
            skipped=earlier.skipped + batch.report.skipped,
            cut=earlier.cut + cut,
        )
        return Part(tokens, after, batch.report.first, batch.report.ignored)

    def _seek(self) -> Iterator[_Row]:
        """Opens the rows at the cursor, and checks that they go on as they did."""
        cursor = self.cursor
        # A library's state may miss by some records, and reading up to the place cannot.
        for state in [cursor.state, None] if cursor.state else [None]:
            rows = self._rows_from(cursor, state)
            row = self._next = next(rows, None)
            found = row and (row.split, row.done, digest_of(row.record, self.plan.reader))
            if not cursor.digest or found == (cursor.split, cursor.done, cursor.digest):
                return rows
        raise InputError(
            f"{self.plan.splits.name(self._split)} no longer gives the same records in the same "
            "order, so a resume would repeat some and skip others; "
            "restore it, or take only the weights to a new run.dir with train.init_from"
        )

    def _rows_from(self, cursor: Cursor, state: Any) -> Iterator[_Row]:
        plan = self.plan
        count = len(plan.splits)
        order = SampleOrder(count, self.seed)
        dealt = range(cursor.epoch * count + self.number, (cursor.epoch + 1) * count, plan.lanes)
        buffer = min(1 << 20, max(1 << 15, plan.pool_size // plan.lanes))
        skip = cursor.done
        for place in range(cursor.split, len(dealt)):
            self._split = int(order.indices(dealt[place], dealt[place] + 1)[0])
            self._reading = Reading(plan.reader.columns, skip, state, buffer)
            for done, (where, record) in enumerate(self._rows_of_split(), skip):
                key = digest_of(record, plan.reader) if plan.splits.repeats else (self._split, done)
                yield _Row(place, done, where, record, key in plan.held_out)
            plan.splits.require_unchanged(self._split)
            skip = 0
            state = None

    def _rows_of_split(self) -> Iterator[tuple[str, Any]]:
        """What follows damage counts as one broken record, or no run could get past it."""
        splits = self.plan.splits
        try:
            yield from splits.rows(self._split, self._reading)
        except Unavailable:
            raise
        except InputError as error:
            splits.require_unchanged(self._split)
            self._reading.tell = lambda: None
            yield f"the rest of {splits.name(self._split)}", BrokenRecord(str(error))


def _document(row: _Row, make: Callable[[Any], Document], report: SkipReport) -> Document:
    try:
        if isinstance(row.record, BrokenRecord):
            raise row.record
        return make(row.record)
    except BrokenRecord as error:
        if not report.skip:  # A file that is mended now is another stream.
            raise InputError(
                f"{row.where}: {error}; set data.skip_broken=true to go on without it"
            ) from None
        report.add(row.where, error)
        return []


def digest_of(record: Any, reader: RecordReader) -> str:
    """A digest of the fields that make the record a document."""
    values = [record.get(name) for name in reader.form.fields if isinstance(record, dict)]
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())


def shuffled(count: int, *seed: int) -> list[int]:
    """A permutation that no release of NumPy may change."""
    return np.random.RandomState(derive_seed(*seed) % 2**32).permutation(count).tolist()
