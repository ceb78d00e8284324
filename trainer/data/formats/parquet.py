"""Parquet files."""

import contextlib
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from trainer.config.schema.data import ParquetConfig
from trainer.data import Data, LoadContext, files, tables
from trainer.data.files import File
from trainer.data.streaming import Reading, head
from trainer.data.streaming.file_splits import FileSplits
from trainer.data.waiting import still_waiting
from trainer.utils import extras
from trainer.utils.errors import InputError, brief

_BATCH = 256
_LARGEST_SPLIT = 1 << 28


def load(config: ParquetConfig, load_context: LoadContext) -> Data:
    """Loads the records of the Parquet files that the config names."""
    train, val = files.splits(config, load_context, ("**/*.parquet", "**/*.pq"))
    class_names = _class_names if load_context.head else None
    as_tables = functools.partial(tables.of_files, unit="row", rows=_rows, class_names=class_names)
    if not config.streaming:
        return tables.load(config, load_context, as_tables(train), as_tables(val))

    def counts(sizes: list[int]) -> list[int]:
        # Each split has to read its file's footer, so a large data set gets large ones.
        size = max(1, max(config.shuffle_kib << 10, sum(sizes) // 4) // config.lanes)
        wanted = [-(-its // min(size, _LARGEST_SPLIT)) for its in sizes]
        if len(train) >= config.lanes:
            return wanted
        # Lanes that get nothing would shrink the pool.
        groups = (_footer(file, files.version(file)).num_row_groups for file in train)
        return list(map(min, wanted, groups))

    stream = FileSplits(train, counts, _split_rows, load_context)
    return head.load(config, load_context, stream, as_tables(val))


def _split_rows(file: File, split: int, count: int, reading: Reading) -> Iterator[tuple[str, Any]]:
    """A split has its share of the file's row groups. A resume reads only its own again."""
    footer = _footer(file, files.version(file))
    lengths = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
    edges = [0, *itertools.accumulate(lengths)]
    first, end = (len(lengths) * n // count for n in (split, split + 1))
    wanted = edges[first] + reading.skip
    groups = [n for n in range(first, end) if edges[n + 1] > wanted]
    if not groups:
        return
    done = edges[groups[0]]
    with _opened(file, metadata=footer, buffer_size=reading.buffer, pre_buffer=False) as table:
        # Group by group, so that damage costs the same rows from wherever they are read.
        each = (table.iter_batches(_BATCH, [n], reading.fields, use_threads=False) for n in groups)
        for batch in itertools.chain.from_iterable(each):
            still_waiting()
            passed = min(len(batch), max(0, wanted - done))
            for number, record in enumerate(batch[passed:].to_pylist(), done + passed + 1):
                yield f"{file}, row {number}", record
            done += len(batch)


@functools.lru_cache(64)
def _footer(file: File, _version: str) -> Any:
    """The file's metadata. Arrow would fetch 64 KiB for it, however small it is."""
    with _as_damage(file), files.open_binary(file, buffer=1) as raw:
        raw.seek(max(0, files.size(file) - 8))
        tail = raw.read(8)
        length = int.from_bytes(tail[:4], "little") if tail[4:] == b"PAR1" else 0
        raw.seek(max(0, files.size(file) - 8 - length))
        return _library().read_metadata(io.BytesIO(b"PAR1" + raw.read(length) + tail))


def _class_names(file: File) -> dict[str, list[str]]:
    """The names of each field that `datasets` has saved as a `ClassLabel`, or a list of those."""
    with _opened(file) as table:
        described = (table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
        features = json.loads(described).get("info", {}).get("features") or {}
    found = {}
    for name, kind in features.items():
        kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel" and kind.get("names"):
            found[name] = kind["names"]
    return found


def _rows(
    file: File, fields: list[str] | None, on_progress: Callable[[int], None]
) -> Iterator[tuple[int, Any]]:
    size = files.size(file)
    done = 0
    with _opened(file) as table:
        for batch in table.iter_batches(_BATCH, columns=fields):
            yield from enumerate(batch.to_pylist(), done + 1)
            done += len(batch)
            on_progress(size * done // table.metadata.num_rows)


def _library() -> Any:
    return extras.require("pyarrow.parquet", "data=parquet")


@contextlib.contextmanager
def _opened(file: File, **options: Any) -> Iterator[Any]:
    with (
        _as_damage(file),
        files.open_binary(file, buffer=1) as raw,  # Arrow has buffers of its own.
        _library().ParquetFile(raw, page_checksum_verification=True, **options) as table,
    ):
        yield table


@contextlib.contextmanager
def _as_damage(file: File) -> Iterator[None]:
    arrow = extras.require("pyarrow", "data=parquet")
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        reason = brief(error)
        raise InputError(f"{file} is cut short, damaged or not Parquet: {reason}") from None
