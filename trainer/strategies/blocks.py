"""Finds a model's repeated blocks, and recomputes or compiles them. No parameter is renamed."""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.config import TrainConfig
from trainer.errors import InputError


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members with parameters of the outermost `ModuleList`s and `Sequential`s."""
    if not isinstance(model, nn.ModuleList | nn.Sequential):
        found = [block for child in model.children() for block in find_blocks(child)]
        return list(dict.fromkeys(found))
    blocks = []
    for member in model.children():
        if isinstance(member, nn.ModuleList | nn.ModuleDict):  # They have no forward pass.
            blocks += find_blocks(member)
        elif next(member.parameters(), None) is not None:
            blocks.append(member)
    return blocks


def wants_compile(config: TrainConfig, device: torch.device) -> bool:
    if config.compile != "auto":
        return config.compile
    from torch.utils._triton import has_triton

    return device.type == "cuda" and has_triton()


def tune_blocks(
    model: nn.Module, blocks: list[nn.Module], config: TrainConfig, device: torch.device
) -> None:
    if config.activation_checkpointing:
        if not blocks:
            raise InputError(
                "train.activation_checkpointing=true needs a model that keeps its layers "
                "in an nn.ModuleList or nn.Sequential"
            )
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if wants_compile(config, device):
        # Equal blocks share one compilation, and gradients are reduced between them.
        repeated = len({type(block) for block in blocks}) == 1 and len(blocks) > 1
        for module in blocks if repeated else [model]:
            module.compile()
