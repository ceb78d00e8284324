"""Builds the optimizer, and maps its state to and from parameter names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.format import Saved, optimizer_key
from trainer.config import OptimizerConfig
from trainer.errors import InputError
from trainer.targets import check_arguments, locate, parameters


def build_optimizer(config: OptimizerConfig, named: dict[str, nn.Parameter]) -> Optimizer:
    factory = locate("optimizer", config.target)
    accepted = parameters(factory)
    arguments = {"lr": config.lr} | {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in config.arguments.items()
    }
    if config.weight_decay is not None and (config.weight_decay or "weight_decay" in accepted):
        arguments["weight_decay"] = config.weight_decay
    check_arguments("optimizer", factory, arguments, supplied=list(accepted)[:1])
    if _has_fused_kernel(factory) and not {"fused", "foreach"} & set(arguments):
        arguments["fused"] = True
    trainable = [p for p in named.values() if p.requires_grad]
    if not trainable:
        raise InputError("the model has no trainable parameters")
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if p.ndim >= 2]},
        {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
    ]
    try:
        optimizer = factory([group for group in groups if group["params"]], **arguments)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"optimizer._target_={config.target} refuses: {error}") from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer._target_={config.target} does not make a torch optimizer")
    closure = parameters(optimizer.step).get("closure")
    if isinstance(optimizer, torch.optim.SparseAdam) or (
        closure and closure.default is closure.empty
    ):
        raise InputError(
            f"optimizer._target_={config.target} needs a closure or sparse gradients; "
            "a step here gives it one dense gradient"
        )
    return optimizer


def _has_fused_kernel(factory: Any) -> bool:
    return factory in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def optimizer_state(optimizer: Optimizer, named: dict[str, nn.Parameter]) -> dict[str, Any]:
    return {
        optimizer_key(name, key): value
        for name, parameter in named.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(
    optimizer: Optimizer,
    named: dict[str, nn.Parameter],
    saved: Saved,
    read: Callable[[dict[str, Any]], None],
) -> None:
    """The checkpoint says which state exists, so no optimizer needs a step to create it."""
    wanted: dict[str, Any] = {}
    for name, parameter in named.items():
        for key in saved.optimizer_keys(name):
            full = optimizer_key(name, key)
            wanted[full] = (
                saved.values[full] if full in saved.values else _empty(parameter, saved, full)
            )
    read(wanted)
    # Through load_state_dict, which knows the device on which each optimizer wants `step`.
    packed = optimizer.state_dict()
    names = {parameter: name for name, parameter in named.items()}
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for parameter, index in zip(group["params"], packed_group["params"], strict=True):
            name = names[parameter]
            if keys := saved.optimizer_keys(name):
                packed["state"][index] = {key: wanted[optimizer_key(name, key)] for key in keys}
    optimizer.load_state_dict(packed)


def _empty(parameter: Tensor, saved: Saved, key: str) -> Tensor:
    shape, dtype = saved.tensors[key]
    if shape == parameter.shape and not key.endswith(".step"):
        return torch.empty_like(parameter, dtype=dtype)
    return torch.empty(shape, dtype=dtype)
