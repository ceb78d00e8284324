"""Hugging Face `datasets`: by name, from a folder, or as an object."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.config.schema.data import HFDataConfig
from trainer.data import Data, LoadContext, files
from trainer.data.text import records
from trainer.data.text.documents import Table
from trainer.utils import extras
from trainer.utils.errors import InputError, Unavailable, brief, suggest

_ROWS_PER_TABLE = 100_000


def load(config: HFDataConfig, load_context: LoadContext) -> Data:
    """Loads a Hugging Face data set by name or from a folder."""
    splits = _open("data.path", config.path, config.subset)
    if config.val_path:
        train = splits if not isinstance(splits, Mapping) else _split(splits, config.train_split)
        val = _open("data.val_path", config.val_path, config.subset)
        if isinstance(val, Mapping):
            val = _split(val, config.val_split or _val_split_name(val) or "train")
        splits = (train, val)
    return from_objects(config, load_context, splits)


def holds_records(splits: Any) -> bool:
    """Whether these are `datasets` objects whose rows are records, and not yet samples."""
    first = splits[0] if isinstance(splits, tuple) and splits else splits
    first = next(iter(first.values()), None) if isinstance(first, Mapping) else first
    dataset_class = getattr(sys.modules.get("datasets"), "Dataset", None)
    if not isinstance(dataset_class, type):
        return False
    is_hugging_face = dataset_class.__module__.startswith("datasets.arrow_dataset")
    return is_hugging_face and isinstance(first, dataset_class) and not hasattr(first, "collate")


def from_objects(config: HFDataConfig, load_context: LoadContext, splits: Any) -> Data:
    """Loads an open `Dataset`, `DatasetDict` or `(train, val)` tuple as records."""
    if isinstance(splits, Mapping):
        val_name = config.val_split or _val_split_name(splits)
        train = _split(splits, config.train_split)
        val = _split(splits, val_name) if val_name else None
        if others := sorted(splits.keys() - {config.train_split, val_name}):
            load_context.note(f"ignored: the split(s) {', '.join(others)}")
    else:
        train, val = splits if isinstance(splits, tuple) else (splits, None)
    class_names = _class_names(train)
    for name, names in _class_names(val).items() if val and load_context.head else ():
        if names != class_names.get(name, names):
            raise InputError(f"the field {name} numbers its classes differently in the two splits")
    val_tables = _tables("val", val) if val else []
    return records.load(config, load_context, _tables("train", train), val_tables, class_names)


def _class_names(dataset: Any) -> dict[str, list[str]]:
    """The names of each field that is a `ClassLabel`, or a list of those."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in dataset.features.items()}
    return {name: kind.names for name, kind in kinds.items() if hasattr(kind, "names")}


def _open(key: str, path: str, subset: str | None) -> Any:
    datasets = extras.require("datasets", "data=hf")
    folder = Path(path).expanduser()
    if not folder.exists() and (path.startswith((".", "/", "~")) or path.count("/") > 1):
        raise Unavailable(f"{key}={path} does not exist")
    try:
        if any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(str(folder))
        return datasets.load_dataset(str(folder) if folder.exists() else path, subset)
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        reason = brief(error.__cause__ or error)
        raise InputError(f"cannot load {key}={path}: {reason}") from None


def _val_split_name(splits: Mapping[str, Any]) -> str | None:
    names = ("validation", *files.VALIDATION_NAMES, "test")
    return next((name for name in names if name in splits), None)


def _split(splits: Mapping[str, Any], name: str) -> Any:
    if name not in splits:
        raise InputError(f"the data set has no split {name}; {suggest(name, splits)}")
    return splits[name]


def _tables(split: str, dataset: Any) -> list[Table]:
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    spans = [
        range(len(dataset))[start : start + _ROWS_PER_TABLE]
        for start in range(0, len(dataset) or 1, _ROWS_PER_TABLE)
    ]
    row_bytes = dataset.data.nbytes // max(1, len(dataset.data)) + 1
    return [
        Table(
            f"{split}[{span.start}:{span.stop}]",
            dataset._fingerprint,
            len(span) * row_bytes,
            f"the data set's split {split}, row",
            functools.partial(_rows, dataset, span, row_bytes),
        )
        for span in spans
    ]


def _rows(
    dataset: Any,
    span: range,
    row_bytes: int,
    fields: list[str] | None,
    on_progress: Callable[[int], None],
) -> Iterator[tuple[int, Any]]:
    if dataset.format["type"] != "custom" and fields and set(fields) <= set(dataset.column_names):
        dataset = dataset.select_columns(fields)
    for start in span[::256]:
        try:
            columns = dataset[start : min(start + 256, span.stop)]
        except OSError as error:
            raise Unavailable(f"cannot read the data set from row {start + 1}: {error}") from None
        for number, values in enumerate(zip(*columns.values(), strict=True), start + 1):
            yield number, dict(zip(columns, values, strict=True))
        on_progress((start - span.start) * row_bytes)
