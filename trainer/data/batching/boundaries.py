"""Says where the documents of a micro-batch begin, so that a model can keep them apart."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Boundaries:
    """The documents of tokens `[batch, time]`, taken row after row. None spans two rows.

    It is a plain object, because engines would cast or copy the tensors of a tuple or dataclass.
    """

    def __init__(
        self,
        lengths: list[int],
        offsets: Tensor,
        positions: Tensor,
        longest: int,
        group: Any = None,
        rows: tuple[int, int] | None = None,
    ) -> None:
        self.lengths = lengths
        # Where each document begins and the last one ends, as attention kernels take it.
        self.offsets = offsets
        # Each token's position in its own document, shaped like the tokens.
        self.positions = positions
        # A bound on the lengths that holds for every batch, so that nothing is compiled again.
        self.longest = longest
        # Under context parallelism: the process group whose ranks each have one shard of the
        # tokens and of `positions`. The lengths and the offsets are those of the whole.
        self.group = group
        # The number and the length of the documents, if all but the padding at the end are equal.
        self.rows = rows

    @classmethod
    def of(cls, lengths: np.ndarray, rows: int, context: int) -> "Boundaries":
        """Describes documents of these `lengths`, none above `context`, that fill `rows` rows."""
        offsets = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
        return cls(
            lengths.tolist(),
            torch.from_numpy(offsets.astype(np.int32)),
            torch.from_numpy(positions.reshape(rows, -1).copy()),
            context,
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Boundaries":
        """A copy with `function` applied to each tensor."""
        offsets, positions = function(self.offsets), function(self.positions)
        return Boundaries(self.lengths, offsets, positions, self.longest, self.group, self.rows)
