"""Fuses a decoder's head with its cross-entropy, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.data import IGNORE
from trainer.data.batching.loader import MicroBatch
from trainer.models.spec import spec_of
from trainer.strategies import StrategyInputs
from trainer.tasks.cross_entropy import CrossEntropy

# The passes of a fine-tune on a CPU are short, and its logits would otherwise set its peak memory.
_CPU_TOKENS = 128


class ChunkedHead:
    """Computes the head and its loss for `tokens` tokens at a time.

    It replaces the head's `forward`, because there an engine has the whole weight gathered.
    """

    def __init__(self, head: nn.Linear, tokens: int, dtype: torch.dtype) -> None:
        self.head = head
        self.tokens = tokens
        self.dtype = dtype
        self.gradient: Callable[..., tuple[Tensor, Tensor]] = _loss_and_gradient
        # While `targets` is set, the head returns the summed loss in place of logits. When
        # `scoring`, it also returns the number of correct targets.
        self.targets: Tensor | None = None
        self.scoring = False
        self._original_forward = head.forward
        head.forward = self._forward  # type: ignore[method-assign,assignment]

    @classmethod
    def of(cls, setup: StrategyInputs) -> "ChunkedHead | None":
        """Installs a chunked head on the model, or returns None where that does not apply."""
        spec = spec_of(setup.model)
        head = setup.model.get_submodule(spec.head) if spec.head and spec.returns_head else None
        if type(head) is not nn.Linear or head.bias is not None or isinstance(head.weight, DTensor):
            return None
        tokens = setup.train.tokens_at_once(head.out_features)
        if tokens and setup.varying_shapes and setup.world.device.type == "cpu":
            tokens = setup.train.loss_chunk or min(tokens, _CPU_TOKENS)
        supported = setup.task.is_default and setup.dtype != torch.float16
        return cls(head, tokens, setup.dtype) if tokens and supported else None

    def expect(self, micro: MicroBatch, scoring: bool) -> bool:
        """Prepares for a pass on `micro`. Returns False if its logits are few enough to be made."""
        self.targets = None
        if micro.scored is None and micro.targets.numel() <= self.tokens:
            return False
        self.targets = micro.targets.clone()
        self.targets[micro.samples or len(self.targets) :] = IGNORE  # A pipeline pads its passes.
        self.scoring = scoring
        return True

    def _forward(self, x: Tensor) -> Tensor:
        if self.targets is None:
            return self._original_forward(x)
        x = x.flatten(0, -2).to(self.dtype)
        weight = self.head.weight.to(self.dtype)
        targets = self.targets.flatten().long().split(self.tokens)
        with torch.autocast(x.device.type, enabled=False):
            if not self.scoring:
                return _ChunkedLoss.apply(x, weight, targets, self.gradient)
            task = CrossEntropy()
            scores = []
            for rows, chunk_targets in zip(x.split(self.tokens), targets, strict=True):
                logits = F.linear(rows, weight)
                scores.append(
                    torch.stack(
                        [task.loss(logits, chunk_targets), task.correct(logits, chunk_targets)]
                    )
                )
            return torch.stack(scores).sum(0)


class _ChunkedLoss(torch.autograd.Function):
    """The chunked loss. Its gradients are made in the forward pass, so no matmul runs twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Any, gradient: Any) -> Tensor:
        """Returns the summed loss over the chunks of `targets`, and saves its gradients."""
        d_x = torch.empty_like(x)
        losses = []
        size = len(targets[0])
        d_weight = (
            torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        )
        for rows, d_rows, chunk_targets in zip(
            x.split(size), d_x.split(size), targets, strict=True
        ):
            loss, d_logits = gradient(F.linear(rows, weight), chunk_targets)
            losses.append(loss)
            torch.mm(d_logits, weight, out=d_rows)
            if d_weight is not None and d_weight.dtype == rows.dtype:
                d_weight.addmm_(d_logits.T, rows)
            elif d_weight is not None:
                d_weight += d_logits.T @ rows
            del d_logits
        ctx.save_for_backward(d_x, None if d_weight is None else d_weight.to(weight.dtype))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Scales the saved gradients by the gradient of the loss."""
        (scale,) = grad_outputs
        scaled = [None if grad is None else _scaled(grad, scale) for grad in ctx.saved_tensors]
        return *scaled, None, None


def _scaled(tensor: Tensor, scale: Tensor) -> Tensor:
    """`tensor * scale`, without first rounding `scale` to 16 bits and so biasing each gradient."""
    return torch.mul(tensor, scale.reshape(1), out=torch.empty_like(tensor))


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of one chunk, and its gradient with respect to the logits."""
    log_probs = logits.float().log_softmax(-1)
    counted = (targets != IGNORE)[:, None]
    loss = F.nll_loss(log_probs, targets, reduction="sum")
    one_hot = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return loss, log_probs.exp_().add_(one_hot, alpha=-1).mul_(counted).to(logits.dtype)
