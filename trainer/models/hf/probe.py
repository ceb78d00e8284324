"""Runs a causal model's own code on a few tokens, with cheap stand-ins for its weights.

That takes a moment and no memory at any size, and shows what no config declares.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.overrides import TorchFunctionMode

from trainer.models import without_penalty
from trainer.models.spec import ModelSpec

# The probe's two samples are this long, and begin with so many tokens in common.
LENGTH = 11
COMMON = 4
# A matrix product adds its inputs up into this many, and so costs next to nothing.
_FOLDED = 16


def tokens(model: Any) -> Tensor:
    """Two samples of ordinary tokens."""
    first = torch.arange(LENGTH) + 3
    both = torch.stack([first, torch.where(first < COMMON + 3, first, first + LENGTH)])
    return both % model.config.get_text_config().vocab_size


def logits(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """What a model or a stage returns, without any penalty."""
    return without_penalty(model(*args, **kwargs))[0]


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two results differ by no more than rounding. Those that say nothing do not."""
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() < 1e-4 * theirs.std())


@contextlib.contextmanager
def standing_in(model: nn.Module, spec: ModelSpec) -> Iterator[None]:
    """Within the block, the model is in evaluation mode, and its weights are views of noise."""
    with unset_fake_temporarily(), torch.no_grad(), contextlib.ExitStack() as undo:
        longest = max(sum(parameter.shape) for parameter in model.parameters())
        noise = torch.randn(longest + 256, generator=torch.Generator().manual_seed(0))
        vectors = 1 + noise / 4
        offsets = itertools.cycle(range(256))
        for module in model.modules():
            undo.callback(vars(module).update, training=module.training)
            module.training = False
            undo.callback(module._parameters.update, dict(module._parameters))
            for name, weight in list(module.named_parameters(recurse=False)):
                values = noise if weight.ndim > 1 else vectors
                view: Any = values.as_strided(weight.shape, [1] * weight.ndim, next(offsets))
                module._parameters[name] = view.requires_grad_()
            if hasattr(module, "has_gate"):  # It follows the `ExpertsInterface`.
                undo.callback(vars(module).update, forward=module.forward)
                vars(module)["forward"] = functools.partial(_experts, spec)
        with _CheapProducts(noise):
            yield


def _experts(
    spec: ModelSpec, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    # Configs have many names for this number.
    spec.active_experts = top_k_index.shape[1] if spec.experts else 0
    return hidden_states.roll(1, -1).tanh() * top_k_weights.sum(-1, keepdim=True)


class _CheapProducts(TorchFunctionMode):
    """Replaces a product with a stand-in by one of low rank, which still depends on every input."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._memory = noise.untyped_storage().data_ptr()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "linear" and self._is_stand_in(args[1]):
            return _product(args[0], args[1].mT)
        if name in ("addmm", "bmm", "matmul", "mm") and self._is_stand_in(args[-1]):
            return _product(*args[-2:])
        return function(*args, **kwargs or {})

    def _is_stand_in(self, weight: Tensor) -> bool:
        return weight.ndim > 1 and weight.untyped_storage().data_ptr() == self._memory


def _product(x: Tensor, weight: Tensor) -> Tensor:
    width = x.shape[-1]
    folded = min(width, _FOLDED)
    sums = F.pad(x, (0, -width % folded)).unflatten(-1, (-1, folded)).sum(-2)
    return sums / math.sqrt(width) @ weight[..., :folded, :]
