"""Map-style data sets: anything with `len()` whose items are `(input, target)` pairs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from trainer.data import Data, DataInfo
from trainer.errors import InputError
from trainer.seeds import derive, seed_all


class MapSource:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate = getattr(dataset, "collate", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        samples = []
        for offset, index in enumerate(indices.tolist()):
            # A sample's augmentation must not depend on which rank or process loads it.
            seed_all(derive(seed, "sample", position + offset))
            samples.append(self.dataset[index])
        batch = self.collate(samples) if self.collate else _stack(samples)
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(
                "the data set's samples must be (input, target) pairs; "
                "several inputs go in a tuple or a dictionary in first place"
            )
        return batch[0], batch[1]


def _stack(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"cannot stack the samples into a batch ({error}); give the data set a "
            "collate(samples) method, or for images set data.image_size"
        ) from None


def adapt(splits: Any) -> Data:
    """From a data set, a `(train, val)` tuple or a `{"train": ..., "val": ...}` mapping."""
    if isinstance(splits, Mapping):
        if "train" not in splits or set(splits) - {"train", "val"}:
            raise InputError(f"the data's splits must be 'train' and 'val', not {list(splits)}")
        train, val = splits["train"], splits.get("val")
    elif isinstance(splits, tuple) and len(splits) == 2:
        train, val = splits
    else:
        train, val = splits, None
    for dataset in (train,) if val is None else (train, val):
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset | torch.utils.data.DataLoader):
            raise InputError(
                f"the data is a {type(dataset).__name__}; it must have __len__ and __getitem__"
            )
    if not len(train):
        raise InputError("the training data set is empty")
    source = MapSource(train)
    inputs, _ = source.batch(np.zeros(1, dtype=np.int64), 0, 0)
    classes = getattr(train, "classes", None)
    info = DataInfo(
        fingerprint=f"{len(train)} samples",
        vocab_size=getattr(train, "vocab_size", None),
        classes=len(classes) if isinstance(classes, list | tuple) else classes,
        shape=list(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else None,
    )
    return Data(source, MapSource(val) if val is not None and len(val) else None, info)
