"""Hands the tables of any format of records to the reader that the model and the records need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from trainer.config.schema.data import RecordsConfig
from trainer.data import Data, LoadContext, files
from trainer.data.files import File
from trainer.data.media import records as media_records
from trainer.data.media.survey import has_media
from trainer.data.text import labelled_records, records
from trainer.data.text.documents import Table
from trainer.utils.errors import InputError


def load(
    config: RecordsConfig, load_context: LoadContext, train: list[Table], val: list[Table]
) -> Data:
    """Loads the tables' records with their media, with their labels, or as documents."""
    if has_media(config, load_context, train + val):
        return media_records.load(config, load_context, train, val)
    reader = labelled_records if load_context.head else records
    data = reader.load(config, load_context, train, val)
    if config.processor or config.media_root:  # Only now, as a broken file would be the cause.
        raise InputError(
            "data.processor and data.media_root need records with images or audio, and a model "
            "that takes those"
        )
    return data


def of_files(
    paths: list[File],
    unit: str,
    rows: Any,
    parsing: Sequence[Any] = (),
    class_names: Callable[[File], dict[str, list[str]]] | None = None,
) -> list[Table]:
    """One table for each file.

    `rows` is like `Table.rows`, with the file as its first argument. `unit` is what messages call a
    record, such as "line". `parsing` has the settings that change what is read from a file.
    """
    return [
        Table(
            name,
            [*files.stamp(file), *parsing],
            files.size(file),
            f"{file}, {unit}",
            functools.partial(rows, file),
            class_names(file) if class_names else {},
            file.parent,
        )
        for name, file in zip(files.names(paths), paths, strict=True)
    ]
