"""Hugging Face `datasets`: by name, from a folder, or as an object."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from trainer.config.schema.data import HFDataConfig
from trainer.config.secrets import scrub
from trainer.config.tree import declared, schema_of, section_from
from trainer.data import Data, LoadContext, files, tables
from trainer.data.batching.collate import SPAN_LABELS
from trainer.data.remote import listing
from trainer.data.splits import WORDS, by_name
from trainer.data.streaming import Reading, head
from trainer.data.streaming.dataset_splits import DatasetSplits
from trainer.data.text.documents import Table
from trainer.data.text.fields import Cells
from trainer.utils import extras, urls
from trainer.utils.errors import DATA_SET, InputError, Unavailable, blaming, brief, suggest

_ROWS_PER_TABLE = 100_000
_ROWS_PER_SHARD = 10_000
_MOST_COLUMNS = 1024
_LARGEST_STREAMED_VAL = 1 << 24
_ON_THE_HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?")
_SAVED = ("state.json", "dataset_dict.json")
_FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".csv": "csv", ".tsv": "csv"}


def load(config: HFDataConfig, load_context: LoadContext) -> Data:
    """Loads a Hugging Face data set by name or from a folder."""
    if _is_in_a_store(config.path) and not _was_saved("data.path", config.path, config):
        return _of_remote_files(config, load_context)
    splits, untyped = _open("data.path", config.path, config)
    if config.val_path:
        train = splits if not isinstance(splits, Mapping) else _split(splits, config.train_split)
        val, val_untyped = _open("data.val_path", config.val_path, config)
        if isinstance(val, Mapping):
            val = _split(val, _val_split_name(config, val) or "train")
        return from_objects(config, load_context, (train, val), (untyped, val_untyped))
    return from_objects(config, load_context, splits, (untyped, untyped))


def _is_in_a_store(path: str) -> bool:
    return bool(urls.protocol_of(path)) and not _ON_THE_HUB.fullmatch(path)


def _was_saved(key: str, path: str, config: HFDataConfig) -> bool:
    """Whether `save_to_disk` has written the folder."""
    if urls.protocol_of(path):
        return any(listing.lookup(listing.at(key, path, config) / name) for name in _SAVED)
    return any(Path(path, name).is_file() for name in _SAVED)


def _of_remote_files(config: HFDataConfig, load_context: LoadContext) -> Data:
    """`datasets` cannot tell what a folder in a store holds, so its files go to our own formats."""
    quiet = replace(load_context, note=lambda line: None)
    found = files.find("data.path", config.path, ("**/*",), quiet, config=config)
    suffixes = {suffix.lower() for file in found for suffix in file.suffixes}
    name = next((name for suffix, name in _FORMATS.items() if suffix in suffixes), "jsonl")
    keys = declared(schema_of("data", {"name": name}))
    if config.subset or config.val_split or config.train_split != "train":
        raise InputError(
            f"the files at {urls.public(config.path)} have no subsets or named splits; "
            "name the ones that you want in data.path and data.val_path"
        )
    values = {"name": name} | {key: value for key, value in vars(config).items() if key in keys}
    if config.streaming and "streaming" not in keys:
        raise InputError("data.streaming reads no CSV files from a store; save them as Parquet")
    module = importlib.import_module(f"trainer.data.formats.{name}")
    load_context = replace(load_context, listed={config.path: found})
    return module.load(section_from("data", values), load_context)


def holds_records(splits: Any) -> bool:
    """Whether these are `datasets` objects whose rows are records, and not yet samples."""
    first = _first(splits)
    return _is_a(first, "arrow_dataset", "Dataset") and not hasattr(first, "collate")


def streams_records(splits: Any) -> bool:
    """Whether these are streaming `datasets` objects whose rows are not yet samples."""
    if not _is_stream(first := _first(splits)) or hasattr(first, "collate"):
        return False
    with blaming(DATA_SET), files.reaching(DATA_SET):
        names = first.column_names or next(iter(first.with_format(None)), ())
    return bool(names) and {"labels", *SPAN_LABELS}.isdisjoint(names)


def _is_stream(dataset: Any) -> bool:
    return _is_a(dataset, "iterable_dataset", "IterableDataset")


def _is_a(value: Any, module: str, name: str) -> bool:
    """It imports nothing, as `datasets` may be absent or a module of the user's."""
    return isinstance(value, getattr(sys.modules.get(f"datasets.{module}"), name, ()))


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
    val_tables = []
    if _is_stream(val):
        val_tables = [_streamed_val(_splits("val", val, untyped[1], config), load_context)]
    elif val:
        val_tables = _tables("val", val, untyped[1], config.val_path or config.path)
    if not (config.streaming or _is_stream(train)):
        train_tables = _tables("train", train, untyped[0], config.path)
        return tables.load(config, load_context, train_tables, val_tables)
    stream = _splits("train", train, untyped[0], config)
    if not stream.can_seek:
        load_context.note(
            "a resume has to read each of this data set's open shards again, since its shuffle() "
            "keeps no state; Pitstop shuffles by itself, so you may leave that out"
        )
    return head.load(config, load_context, stream, val_tables)


def _splits(split: str, dataset: Any, untyped: bool, config: HFDataConfig) -> DatasetSplits:
    if not _is_stream(dataset):
        dataset = dataset.to_iterable_dataset(1 + len(dataset) // _ROWS_PER_SHARD)
    label = f"the data set's split {split}"
    return DatasetSplits(dataset, label, Cells if untyped else dict, config.retry_seconds)


def _streamed_val(stream: DatasetSplits, load_context: LoadContext) -> Table:
    """It has no fingerprint, so it is read at each start, and its records are its stamp."""

    def read() -> list[Any]:
        found: list[Any] = []
        size = 0
        for number in range(len(stream)):
            for _, record in stream.rows(number, Reading()):
                if size > _LARGEST_STREAMED_VAL:
                    load_context.note(f"for validation: the first {len(found):,} of its records")
                    return found
                load_context.beat()
                found.append(record)
                size += len(repr(record))
        return found

    records = stream.patiently(read)
    stamp = xxhash.xxh3_128_hexdigest(ascii(records).encode())
    place = "the data set's split val, row"
    return Table("val", stamp, len(records), place, lambda *_: enumerate(records, 1))


def _class_names(dataset: Any) -> dict[str, list[str]]:
    """The names of each field that is a `ClassLabel`, or a list of those."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in dataset.features.items()}
    return {name: kind.names for name, kind in kinds.items() if hasattr(kind, "names")}


def _open(key: str, path: str, config: HFDataConfig) -> tuple[Any, bool]:
    """The data set, and whether its fields are cells that were read as text."""
    datasets = extras.require("datasets", "data=hf")
    name, options = _locate(key, path, datasets)
    try:
        if not options and _was_saved(key, name, config):
            return datasets.load_from_disk(name), False
        if not config.infer_types:
            builder = datasets.load_dataset_builder(name, config.subset, **options)
            options |= _keeping_text(builder)
        splits = datasets.load_dataset(name, config.subset, streaming=config.streaming, **options)
        return splits, "converters" in options
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        reason = scrub(brief(error.__cause__ or error))
        raise InputError(f"cannot load {key}={urls.public(path)}: {reason}") from None


def _locate(key: str, path: str, datasets: Any) -> tuple[str, dict[str, Any]]:
    """What `datasets` calls the data set, and its revision on the hub."""
    if on_the_hub := _ON_THE_HUB.fullmatch(path):
        return on_the_hub[1], {"revision": on_the_hub[2]}
    if urls.protocol_of(path):
        return path, {}
    folder = Path(path := urls.as_path(path)).expanduser()
    # `datasets` takes a name such as json for a reader, which searches the whole working folder.
    if folder.exists():
        return str(folder.absolute()), {}
    if path.startswith((".", "/", "~")) or path.count("/") > 1:
        raise Unavailable(f"{key}={path} does not exist")
    if path in datasets.packaged_modules._PACKAGED_DATASETS_MODULES:
        raise InputError(
            f"{key}={path} is a reader of datasets; name the folder that has the files"
        )
    return path, {}


def _keeping_text(builder: Any) -> dict[str, Any]:
    """Arguments without which pandas would read the cell None as missing, and 007 as 7."""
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
