"""What a batch's targets are worth: their count, and the summed loss on them."""

from typing import Any, Protocol

from torch import Tensor


class Task(Protocol):
    """A task may also have `correct(outputs, targets)`, a sum that gives `val_accuracy`."""

    def count(self, targets: Any) -> float:
        """How many targets these are, or what they weigh. It cannot depend on the model."""

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The sum of their losses."""
