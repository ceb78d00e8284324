"""Hugging Face `datasets`: by name, from a folder, or as an object."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.config.schema.data import HFDataConfig
from trainer.data import Data, LoadContext, tables
from trainer.data.splits import WORDS, by_name
from trainer.data.text.documents import Table
from trainer.data.text.fields import Cells
from trainer.utils import extras
from trainer.utils.errors import InputError, Unavailable, brief, suggest

_ROWS_PER_TABLE = 100_000
_MOST_COLUMNS = 1024


def load(config: HFDataConfig, load_context: LoadContext) -> Data:
    """Loads a Hugging Face data set by name or from a folder."""
    splits, untyped = _open("data.path", config.path, config)
    if config.val_path:
        train = splits if not isinstance(splits, Mapping) else _split(splits, config.train_split)
        val, val_untyped = _open("data.val_path", config.val_path, config)
        if isinstance(val, Mapping):
            val = _split(val, _val_split_name(config, val) or "train")
        return from_objects(config, load_context, (train, val), (untyped, val_untyped))
    return from_objects(config, load_context, splits, (untyped, untyped))


def holds_records(splits: Any) -> bool:
    """Whether these are `datasets` objects whose rows are records, and not yet samples."""
    first = _first(splits)
    dataset_class = getattr(sys.modules.get("datasets"), "Dataset", None)
    if not isinstance(dataset_class, type):
        return False
    is_hugging_face = dataset_class.__module__.startswith("datasets.arrow_dataset")
    return is_hugging_face and isinstance(first, dataset_class) and not hasattr(first, "collate")


def has_audio(splits: Any) -> bool:
    """Whether these are `datasets` objects with clips that are not yet features."""
    columns = getattr(_first(splits), "column_names", None) or ()
    return "audio" in columns and "labels" not in columns


def _first(splits: Any) -> Any:
    first = splits[0] if isinstance(splits, tuple) and splits else splits
    return next(iter(first.values()), None) if isinstance(first, Mapping) else first


def from_objects(
    config: HFDataConfig,
    load_context: LoadContext,
    splits: Any,
    untyped: tuple[bool, bool] = (False, False),
) -> Data:
    """Loads an open `Dataset`, `DatasetDict` or `(train, val)` tuple as records.

    `untyped` says for each of the two splits whether its fields are the cells of a CSV file.
    """
    if isinstance(splits, Mapping):
        val_name = _val_split_name(config, splits)
        train = _split(splits, config.train_split)
        val = _split(splits, val_name) if val_name else None
        if others := sorted(splits.keys() - {config.train_split, val_name}):
            load_context.note(f"ignored: the split(s) {', '.join(others)}")
    else:
        train, val = splits if isinstance(splits, tuple) else (splits, None)
    train_tables = _tables("train", train, untyped[0], config.path)
    val_tables = _tables("val", val, untyped[1], config.val_path or config.path) if val else []
    return tables.load(config, load_context, train_tables, val_tables)


def _class_names(dataset: Any) -> dict[str, list[str]]:
    """The names of each field that is a `ClassLabel`, or a list of those."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in dataset.features.items()}
    return {name: kind.names for name, kind in kinds.items() if hasattr(kind, "names")}


def _open(key: str, path: str, config: HFDataConfig) -> tuple[Any, bool]:
    """The data set, and whether its fields are cells that were read as text."""
    datasets = extras.require("datasets", "data=hf")
    folder = Path(path).expanduser()
    if not folder.exists() and (path.startswith((".", "/", "~")) or path.count("/") > 1):
        raise Unavailable(f"{key}={path} does not exist")
    # `datasets` takes a name such as json for a reader, which searches the whole working folder.
    if folder.exists():
        name = str(folder.absolute())
    elif (name := path) in datasets.packaged_modules._PACKAGED_DATASETS_MODULES:
        raise InputError(
            f"{key}={path} is a reader of datasets; name the folder that has the files"
        )
    try:
        if any((folder / file).is_file() for file in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(name), False
        options = {} if config.infer_types else _keeping_text(datasets, name, config.subset)
        return datasets.load_dataset(name, config.subset, **options), "converters" in options
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        reason = brief(error.__cause__ or error)
        raise InputError(f"cannot load {key}={path}: {reason}") from None


def _keeping_text(datasets: Any, name: str, subset: str | None) -> dict[str, Any]:
    """Arguments without which pandas would read the cell None as missing, and 007 as 7."""
    builder = datasets.load_dataset_builder(name, subset)
    if not hasattr(builder.config, "pd_read_csv_kwargs"):
        return {}
    if builder.info.features:  # The data set's card declares the types.
        return {"keep_default_na": False, "na_values": [""]}
    return {"na_filter": False, "converters": dict.fromkeys(range(_MOST_COLUMNS), str)}


def _val_split_name(config: HFDataConfig, splits: Mapping[str, Any]) -> str | None:
    if config.val_split:
        return config.val_split
    # Of splits such as test_sft and test_gen, only the user can tell which goes with the training.
    names = [name for name in (*WORDS["val"], *WORDS["test"]) if name in splits]
    if config.split_names:
        others = [name for name in splits if name not in (*names, config.train_split)]
        names = by_name(["train", *names, *others], config.split_names)["val"]
    return next(iter(names), None)


def _split(splits: Mapping[str, Any], name: str) -> Any:
    if name not in splits:
        raise InputError(f"the data set has no split {name}; {suggest(name, splits)}")
    return splits[name]


def _tables(split: str, dataset: Any, untyped: bool, folder: str) -> list[Table]:
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)  # A copy.
        _leave_encoded(dataset.info.features)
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
            functools.partial(_rows, dataset, span, row_bytes, Cells if untyped else dict),
            _class_names(dataset),
            Path(folder),
        )
        for span in spans
    ]


def _leave_encoded(feature: Any) -> None:
    """Has images and audio read as paths or bytes, for the loader's workers to decode."""
    if type(feature).__name__ in ("Image", "Audio"):
        feature.decode = False
    elif hasattr(feature, "feature"):
        _leave_encoded(feature.feature)
    for inner in feature.values() if isinstance(feature, dict) else ():
        _leave_encoded(inner)


def _rows(
    dataset: Any,
    span: range,
    row_bytes: int,
    record: type[dict[str, Any]],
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
            yield number, record(zip(columns, values, strict=True))
        on_progress((start - span.start) * row_bytes)
