"""Parquet files."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from trainer.config.schema.data import ParquetConfig
from trainer.data import Data, LoadContext, files, tables
from trainer.data.files import File
from trainer.utils import extras
from trainer.utils.errors import InputError, brief


def load(config: ParquetConfig, load_context: LoadContext) -> Data:
    """Loads the records of the Parquet files that the config names."""
    splits = files.splits(config, load_context, ("**/*.parquet", "**/*.pq"))
    return tables.load_files(config, load_context, splits, "row", _rows, (), _class_names)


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
        for batch in table.iter_batches(256, columns=fields):
            yield from enumerate(batch.to_pylist(), done + 1)
            done += len(batch)
            on_progress(size * done // table.metadata.num_rows)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    arrow = extras.require("pyarrow", "data=parquet")
    parquet = extras.require("pyarrow.parquet", "data=parquet")
    try:
        with (
            files.open_binary(file, buffer=1) as raw,  # Arrow asks for whole columns.
            parquet.ParquetFile(raw, page_checksum_verification=True) as table,
        ):
            yield table
    except (arrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        reason = brief(error)
        raise InputError(f"{file} is cut short, damaged or not Parquet: {reason}") from None
