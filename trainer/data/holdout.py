"""Chooses the validation samples of data that brings none."""

from dataclasses import dataclass

import numpy as np
import xxhash

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Subset:
    """The samples of one split, among `total`. Only the numbers of those held out are stored."""

    total: int
    # For the training split: how many of its samples come before each one that is held out.
    # For the validation split: the numbers of its samples.
    marks: np.ndarray
    is_held_out: bool = False

    @classmethod
    def whole(cls, total: int) -> "Subset":
        """All samples."""
        return cls(total, np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.marks) if self.is_held_out else self.total - len(self.marks)

    def __getitem__(self, indices: np.ndarray | int) -> np.ndarray:
        if self.is_held_out:
            return self.marks[indices]
        return indices + self.marks.searchsorted(indices, "right")

    def numbers(self) -> np.ndarray:
        """The number of each of its samples among all."""
        return self[np.arange(len(self))]

    def mark(self) -> str:
        """What the validation split adds to the data's fingerprint: nothing if it is the end."""
        if not len(self) or self.marks[0] == self.total - len(self):
            return ""
        return f" without {xxhash.xxh3_64_hexdigest(self.marks.tobytes())}"


def divide(
    total: int,
    fraction: float,
    method: str | None,
    classes: np.ndarray | None = None,
    kept: np.ndarray | None = None,
) -> tuple[Subset, Subset]:
    """The training and the validation split, by `data.val_fraction` and `data.val_from`.

    `classes` has each sample's class, if there is just one. `kept` has the samples that have to be
    trained on, which are by default the first of each class.
    """
    count = total - min(total, max(1, int(total * (1 - fraction))))
    if method == "end":
        held = np.arange(total - count, total)
    elif method == "stride":
        held = np.flatnonzero(np.diff((np.arange(total + 1) * fraction).astype(int)))
    elif classes is None and kept is None:
        held = _spread(total, count)
    else:
        order = np.arange(total) if classes is None else classes.argsort(kind="stable")
        if kept is None and classes is not None:
            kept = np.unique(classes, return_index=True)[1]
        order = order[~np.isin(order, kept)]  # type: ignore[arg-type]
        held = np.sort(order[_spread(len(order), min(count, len(order)))])
    return Subset(total, held - np.arange(len(held))), Subset(total, held, is_held_out=True)


def _spread(total: int, count: int) -> np.ndarray:
    """One number from each of `count` equal spans.

    Its place in the span varies, or data that repeats with the span's period would lose one kind.
    """
    edges = np.arange(count + 1) * total // max(count, 1)
    offsets = np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(edges)
    return edges[1:] - 1 - offsets.astype(np.int64)
