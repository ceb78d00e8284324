"""Data sets, one module per format. Each has `load(config, context) -> Data`."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Source(Protocol):
    """One split, with random access."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """Inputs and targets. Randomness comes from `seed` and `position`, plus 1 a sample."""


@dataclass
class DataInfo:
    """What models and checkpoints need to know of the data."""

    # Differs whenever the training samples do, as far as the format can tell.
    fingerprint: str
    vocab_size: int | None = None
    classes: int | None = None
    # Of one input, if it is a tensor.
    shape: list[int] | None = None
    tokenizer: dict[str, str] | None = None


@dataclass
class Data:
    train: Source
    val: Source | None
    info: DataInfo
    # Set if every training sample has this many cross-entropy targets.
    targets_per_sample: int | None = None
