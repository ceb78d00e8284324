"""Notices the steps that were skipped as not finite, and stops a run that does nothing else."""

import math

import torch
from torch import Tensor

from trainer.checkpoint.format import Progress
from trainer.config.schema.training import TrainConfig
from trainer.utils.errors import Diverged

# A run has diverged after this many skipped steps in a row.
LIMIT = 10
# fp16's loss scale overflows this often on its way down from 2**16 to 1.
_SCALE_HALVINGS = 16


class DivergenceDetector:
    """Counts the steps in a row whose gradient norm is not finite.

    It keeps the norms on the device until the host has another reason to wait for them. The count
    is in the run's `progress`, so that a restart goes on with it.
    """

    def __init__(self, progress: Progress, train: TrainConfig, loss_is_scaled: bool) -> None:
        self._progress = progress
        self._train = train
        self._allowance = _SCALE_HALVINGS if loss_is_scaled else 0
        self._pending: dict[int, Tensor] = {}
        self._diverged: Diverged | None = None

    def observe(self, step: int, grad_norm: Tensor) -> None:
        """Remembers a step's gradient norm, without waiting for the device."""
        self._pending[step] = grad_norm

    def skipped_steps(self) -> list[int]:
        """Returns the steps skipped since the last call. It waits for the device."""
        pending = self._pending
        self._pending = {}
        norms = list(pending.values())
        values = torch.stack(norms).tolist() if len(norms) > 1 else [n.item() for n in norms]
        skipped = []
        for step, value in zip(pending, values, strict=True):
            if math.isfinite(value) or self._diverged:  # From there on, the rollback decides.
                continue
            skipped.append(step)
            before = self._progress.not_finite
            first = before[0] if before and before[1] == step - 1 else step
            self._progress.not_finite = [first, step]
            if step - first + 1 >= self._limit(step):
                message = f"the loss or gradient has not been finite since step {first}"
                self._diverged = Diverged(message, first, step)
        return skipped

    def check(self) -> None:
        """Raises `Diverged` if too many steps in a row have been skipped."""
        if self._diverged:
            raise self._diverged

    def end_of_streak(self, first: int) -> int:
        """The step at which a streak from `first` on would count as a divergence."""
        return min(first + LIMIT + self._allowance - 1, self._train.steps)

    def _limit(self, step: int) -> int:
        """A run too short to reach `LIMIT` has diverged if its whole second half was skipped.

        `train.stop_at` must not change a run's course, so there it takes all steps.
        """
        parent = self._progress.parent
        taken = step - (parent["step"] if parent else 0)
        limit = LIMIT
        if step == self._train.steps:
            limit = min(max(2, (taken + 1) // 2), step)
        elif step == self._train.last_step:
            limit = step
        return min(limit, LIMIT) + self._allowance
