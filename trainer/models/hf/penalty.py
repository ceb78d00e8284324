"""Has a causal model compute the terms that it adds to cross-entropy, such as a balance loss."""

from typing import Any

import torch
from torch import Tensor, nn


def ask_for_penalty(model: Any) -> None:
    """Makes those terms alone the `loss` of the model's output.

    The model then takes the keyword `unpadded`, a mask of the tokens before each row's padding.
    """
    model.loss_function = _no_cross_entropy
    model.register_forward_pre_hook(_with_labels, with_kwargs=True)
    model.base_model.register_forward_pre_hook(_without_mask, with_kwargs=True, prepend=True)


def _no_cross_entropy(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.zeros((), device=logits.device)


def _with_labels(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    mask = {"attention_mask": kwargs["unpadded"]} if "unpadded" in kwargs else {}
    return args, kwargs | mask | {"labels": torch.empty(0)}


def _without_mask(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Causal attention never sees the padding, and a mask would keep it from its fastest kernel."""
    if "unpadded" not in kwargs:
        return args, kwargs
    return args, {k: v for k, v in kwargs.items() if k not in ("unpadded", "attention_mask")}
