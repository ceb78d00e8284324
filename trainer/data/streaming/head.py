"""Loads a stream from a few of its records: their form, a preview, and some for validation."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from trainer.config.schema.data import StreamingConfig
from trainer.data import Data, LoadContext, cache, holdout
from trainer.data.broken import BrokenRecord
from trainer.data.streaming import Reading, Splits
from trainer.data.streaming.lanes import Plan, digest_of
from trainer.data.streaming.source import StreamSource
from trainer.data.text import corpus, records, tokenizers
from trainer.data.text.documents import Table
from trainer.utils.errors import InputError

# The head is a twentieth of the data, within these bounds, from one more place for each 16 MiB.
_SMALLEST = 1 << 16
_LARGEST = 1 << 22
_MOST_PLACES = 8
_READ_TWICE = 16
# The preview has this many bytes for each token of the context, which is enough for one sample.
_BYTES_PER_TOKEN = 32
_SO_FAR = "in the validation data and the first records"


class _Row(NamedTuple):
    split: int
    number: int
    where: str
    # A record in JSON, or in JSON the reason why it is broken.
    text: str


def load(
    config: StreamingConfig, load_context: LoadContext, splits: Splits, val: list[Table]
) -> Data:
    """Makes `Data` of the splits. The `val` tables are loaded whole, as they are without it."""
    tokenizer = _tokenizer(config, load_context)
    enough = max(_SMALLEST, _BYTES_PER_TOKEN * load_context.context)
    rows = _head(config, load_context, splits, not val and config.val_fraction > 0, enough)
    held: list[_Row] = []
    if not val and rows:
        rows = list({row.text: row for row in rows}.values()) if splits.repeats else rows
        parts = holdout.divide(len(rows), config.val_fraction, config.val_from)
        rows, held = ([rows[n] for n in part.numbers()] for part in parts)
        val = [_table("val", held, splits)] if held else []
    preview = [_table("train", list(_up_to(enough, iter(rows))), splits)]
    reader = records.RecordReader.of(config, load_context, preview)
    data = reader.load(replace(config, val_fraction=0), load_context, preview, val, tokenizer)

    held_out = {
        digest_of(json.loads(row.text), reader) if splits.repeats else (row.split, row.number)
        for row in held
    }
    ignored = [note for note in data.notes if note.startswith("ignored: ")]
    plan = Plan(
        splits,
        reader,
        tokenizer.state(),
        min(config.lanes, len(splits)),
        config.shuffle_kib << 10,
        held_out,
        load_context.context,
        corpus.packing_of(config, reader.form.kind),
        data.has_documents,
        config.skip_broken,
        {what for note in ignored for what in note.removeprefix("ignored: ").split(", ")},
    )
    plan.tokenizer = tokenizer
    sizes = [digest.partition("@")[0] for digest in splits.digests.values()]
    fingerprint = _digest(data.info.fingerprint, len(splits), sizes, [row[:2] for row in held])
    settings = [plan.lanes, plan.pool_size, plan.context, plan.packing, plan.skip_broken]
    key = _digest(fingerprint, splits.digests, tokenizer.identity(), settings)
    return replace(
        data,
        train=StreamSource(plan, data.train, fingerprint, key),
        info=replace(
            data.info, fingerprint=fingerprint, files=splits.digests or {"the stream": fingerprint}
        ),
        shuffle=False,
        skipped=0,
        notes=[note if note in ignored else f"{_SO_FAR}, {note}" for note in data.notes],
    )


def _tokenizer(config: StreamingConfig, load_context: LoadContext) -> tokenizers.Tokenizer:
    """Refuses what has to see all records before it can make a sample."""
    name = corpus.tokenizer_name(config, load_context)
    obstacles = {
        "data.tokenizer=char": name == "char",
        "a model that is no causal language model": load_context.head,
        "images or audio": config.processor or config.media_root,
    }
    if obstacle := next((what for what, present in obstacles.items() if present), None):
        raise InputError(f"a stream does not go with {obstacle}; set data.streaming=false")
    return tokenizers.named(name, load_context)


def _head(
    config: StreamingConfig, load_context: LoadContext, splits: Splits, holds_out: bool, least: int
) -> list[_Row]:
    """The first records at a few places. One process reads them for all that share the cache."""
    size = splits.size or len(splits) << 22  # A guess, for a data set that does not tell.
    places = min(len(splits), _MOST_PLACES, 1 + holds_out * size // (1 << 24))
    total = max(2 * least, holds_out * min(_LARGEST, size // 20))

    names = records.field_names(config, load_context)

    def read() -> Iterator[_Row]:
        edges = [len(splits) * place // places for place in range(places + 1)]
        for first, end in itertools.pairwise(edges):
            for row in _up_to(total // places, _rows(splits, range(first, end), names)):
                load_context.beat()
                yield row

    def write(_: int, folder: Path, __: object) -> dict[str, Any]:
        (folder / "rows").write_text(json.dumps(list(read())))
        return {}

    if splits.stamp is None:
        rows = splits.patiently(lambda: list(read()))
        first = rows[:_READ_TWICE]
        again = splits.patiently(lambda: list(itertools.islice(read(), len(first))))
        if first != again:
            raise InputError(
                f"{splits.name(0)} gives other records each time that it is read, so the run "
                "could not resume; let each of its steps depend on the record alone"
            )
        return rows
    entry = cache.entry(
        config.cache, "head", [splits.stamp, len(splits), places, total, sorted(names)]
    )
    ((folder, _),) = cache.build([entry], [1], write, "reading", load_context.beat)
    return [_Row(*row) for row in json.loads((folder / "rows").read_bytes())]


def _rows(splits: Splits, numbers: range, names: set[str]) -> Iterator[_Row]:
    """Fields that no form reads lose their values, which might leave no room for the text."""
    for split in numbers:
        for number, (where, record) in enumerate(splits.rows(split, Reading())):
            if isinstance(record, BrokenRecord):
                record = str(record)
            elif not names.isdisjoint(record):
                record = {name: value if name in names else None for name, value in record.items()}
            yield _Row(split, number, where, json.dumps(record, default=lambda v: type(v).__name__))


def _up_to(size: int, rows: Iterator[_Row]) -> Iterator[_Row]:
    while size > 0 and (row := next(rows, None)):
        size -= len(row.text)
        yield row


def _table(name: str, rows: list[_Row], splits: Splits) -> Table:
    stamp = _digest(rows)
    read = functools.partial(_records, rows, splits.record)
    return Table(name, stamp, sum(len(row.text) for row in rows), "the record in", read)


def _records(
    rows: list[_Row], record: type, _: object, __: Callable[[int], None]
) -> Iterator[tuple[Any, Any]]:
    for row in rows:
        stored = json.loads(row.text)
        yield row.where, BrokenRecord(stored) if isinstance(stored, str) else record(stored)


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
