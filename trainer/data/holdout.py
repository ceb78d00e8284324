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

    `classes` has each sample's class, if there is just one; the first of each class is trained on.
    Otherwise `kept` has the samples that have to be.
    """
    count = total - min(total, max(1, int(total * (1 - fraction))))
    if method == "end":
        held = np.arange(total - count, total)
    elif method == "stride":
        held = np.flatnonzero(np.diff((np.arange(total + 1) * fraction).astype(int)))
    else:
        held = _spread(total, count)
        if classes is not None:
            order = classes.argsort(kind="stable")
            firsts = np.unique(classes[order], return_index=True)[1]
            held = np.sort(order[_avoiding(held, firsts, total)])
        elif kept is not None:
            held = _avoiding(held, kept, total)
    return Subset(total, held - np.arange(len(held))), Subset(total, held, is_held_out=True)


def _spread(total: int, count: int) -> np.ndarray:
    """One number from each of `count` equal spans.

    Its place in the span varies, or data that repeats with the span's period would lose one kind.
    """
    edges = np.arange(count + 1) * total // max(count, 1)
    offsets = np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(edges)
    return edges[1:] - 1 - offsets.astype(np.int64)


def _avoiding(held: np.ndarray, kept: np.ndarray, total: int) -> np.ndarray:
    """Replaces those of `held` that are `kept` by the next free ones, as far as there are any."""
    is_free = np.ones(total, bool)
    is_free[held] = is_free[kept] = False
    free = np.flatnonzero(is_free)
    clashes = np.isin(held, kept)
    following = free.searchsorted(held[clashes]).clip(max=len(free) - 1)
    return np.union1d(held[~clashes], free[following] if len(free) else free)
