"""Spares a language model's head the positions that have no target."""

from typing import Any

from torch import Tensor, nn

from trainer.data.batching.loader import MicroBatch


class TargetRows:
    """Hands the head only the positions that a micro-batch has marked as `scored`."""

    def __init__(self, head: nn.Module) -> None:
        self._pending: MicroBatch | None = None
        # Ahead of the hooks of tensor parallelism, which work on what is left.
        head.register_forward_pre_hook(self._before_head, prepend=True)

    def expect(self, micro: MicroBatch) -> None:
        """Prepares for a forward pass on `micro`."""
        self._pending = None if micro.scored is None else micro

    def finish(self, logits: Any) -> Any:
        """The scored positions' logits, also from a model that has gone around its head."""
        return self._take(logits) if self._pending else logits

    def _before_head(self, head: nn.Module, args: tuple) -> tuple:
        if self._pending and args and args[0].shape[:-1] == self._pending.tokens.shape:
            return (self._take(args[0]), *args[1:])
        return args

    def _take(self, x: Tensor) -> Tensor:
        assert self._pending and self._pending.scored is not None
        scored = self._pending.scored
        self._pending = None
        return x.flatten(0, 1).index_select(0, scored)[None]
