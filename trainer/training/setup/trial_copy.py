"""A copy of a model of any size, for the checks before training to run on real samples."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.distributed.shards import LocalShards
from trainer.models import initial
from trainer.models.copies import copy_with

_MOST_PARAMETERS = 5e8


def is_small(model: nn.Module) -> bool:
    """Whether `trial_copy` gives each of the model's parameters its own values."""
    return sum(parameter.numel() for parameter in model.parameters()) <= _MOST_PARAMETERS


@torch.no_grad()
def trial_copy(model: nn.Module, seed: int, device: torch.device) -> nn.Module:
    """A copy with values, which shares no memory with `model`.

    In a large one, all matrices of one shape are the first of them, so it takes about the memory
    of one block and the embedding.
    """
    small = is_small(model)
    values: dict[Any, Tensor] = {}
    memo = {}
    for name, parameter in model.named_parameters():
        key = name if small or parameter.ndim < 2 else (parameter.shape, parameter.dtype)
        if key not in values and parameter.is_meta:
            values[key] = torch.empty_like(parameter, device=device)
            initial.fill(model, seed, name, LocalShards.whole(values[key]))
        elif key not in values:
            values[key] = parameter.to(device, copy=True)
        memo[id(parameter)] = nn.Parameter(values[key], parameter.requires_grad)
        vars(memo[id(parameter)]).update(vars(parameter))
    return copy_with(model, memo).to(device)
