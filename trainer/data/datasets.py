"""Users' data sets, whose items are `(input, target)` pairs."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from trainer.data import Data, DataInfo, Source, files
from trainer.data.batching.collate import PROBE_BATCH_SIZE, collate
from trainer.data.broken import first_few
from trainer.data.classes import are_distinct
from trainer.data.iterables import IterableSource
from trainer.data.iterables.states import has_state
from trainer.data.remote import ahead
from trainer.utils.errors import DATA_SET, InputError, blaming
from trainer.utils.seeds import derive_seed, seed_all


class MapSource:
    """Presents a map-style data set as a `Source`."""

    remote_ranges = ahead.forwarded("dataset")

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate = functools.partial(collate, dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """Loads and collates the samples, with the global generators seeded anew for each."""
        samples = []
        with blaming(DATA_SET), files.reaching(DATA_SET):
            for offset, index in enumerate(indices.tolist()):
                # A sample's augmentation must not depend on which rank or process loads it.
                seed_all(derive_seed(seed, "sample", position + offset))
                samples.append(self.dataset[index])
        return self.collate(samples)


def adapt(splits: Any) -> Data:
    """Makes `Data` of a data set, a `(train, val)` tuple or a mapping with those two keys."""
    if isinstance(splits, Mapping):
        if "train" not in splits or set(splits) - {"train", "val"}:
            raise InputError(f"the data's splits must be 'train' and 'val', not {list(splits)}")
        train = splits["train"]
        val = splits.get("val")
    elif isinstance(splits, tuple) and len(splits) == 2:
        train, val = splits
    else:
        train = splits
        val = None
    source = _source(train)
    classes = getattr(train, "classes", None)
    info = DataInfo(
        fingerprint="a stream" if isinstance(source, IterableSource) else f"{len(train)} samples",
        vocab_size=getattr(train, "vocab_size", None),
        classes=len(classes) if isinstance(classes, list | tuple) else classes,
        labels=list(classes or ()) if are_distinct(classes) else None,
    )
    if not source:
        raise InputError("the training data set is empty")
    if isinstance(source, MapSource):
        inputs, _ = source.batch(np.zeros(PROBE_BATCH_SIZE, dtype=np.int64), 0, 0)
        info.shape = list(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else None
    if val is not None and _is_named(val):
        named = {str(name): _source(dataset) for name, dataset in val.items()}
        for name, one in named.items():
            if not one:
                raise InputError(f"the validation set {name} is empty")
        return Data(source, None, info, named_val=named)
    val_source = None if val is None else _source(val)
    return Data(source, val_source or None, info)  # An empty split counts as none.


def is_indexed(dataset: Any) -> bool:
    """Whether it is a map-style data set."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, IterableDataset)


def is_stream(dataset: Any) -> bool:
    """Whether it has no index, and gives single samples in a way that can start again."""
    if is_indexed(dataset) or isinstance(dataset, DataLoader):
        return False
    return has_state(dataset) if isinstance(dataset, Iterator) else isinstance(dataset, Iterable)


def _is_named(split: Any) -> bool:
    """Whether it maps names to data sets, and not numbers to samples."""
    return isinstance(split, Mapping) and bool(split) and 0 not in split


def _source(dataset: Any) -> Source:
    if _is_named(dataset):
        raise InputError(
            f"a split is a dictionary with the keys {first_few(list(map(str, dataset)))}, and has "
            "to be one data set; join several with torch.utils.data.ConcatDataset"
        )
    if is_indexed(dataset):
        return MapSource(dataset)
    if is_stream(dataset):
        return IterableSource(dataset)
    raise InputError(
        f"the data is a {type(dataset).__name__}; it must have __len__ and __getitem__, "
        "or an __iter__ that gives single samples and can start again"
    )
