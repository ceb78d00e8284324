"""Notices the steps that were skipped as not finite, and stops a run that does nothing else."""

import torch
from torch import Tensor

from trainer.errors import FatalError

LIMIT = 10
# fp16's loss scale overflows this often on its way down from 2**16 to 1.
_SCALE_HALVINGS = 16


class StabilityMonitor:
    """Keeps gradient norms on the device until the host has another reason to wait for them."""

    def __init__(self, loss_is_scaled: bool) -> None:
        self._allowance = _SCALE_HALVINGS if loss_is_scaled else 0
        self._pending: dict[int, Tensor] = {}
        self._seen = 0
        self.streak = 0

    def observe(self, step: int, grad_norm: Tensor) -> None:
        self._pending[step] = grad_norm

    def skipped_steps(self) -> list[int]:
        """Those since the last call."""
        pending, self._pending = self._pending, {}
        finite = torch.stack(list(pending.values())).isfinite().tolist() if pending else []
        self._seen += len(finite)
        for good in finite:
            self.streak = 0 if good else self.streak + 1
        return [step for step, good in zip(pending, finite, strict=True) if not good]

    def check(self, step: int, last: bool) -> None:
        """A run too short to reach the limit fails if its whole second half was skipped."""
        limit = min(LIMIT, max(2, (self._seen + 1) // 2), step) if last else LIMIT
        if self.streak >= limit + self._allowance:
            raise FatalError(
                f"the loss or gradient has not been finite since step {step - self.streak + 1}; "
                "those steps changed nothing. Check the data, or lower optimizer.lr"
            )
