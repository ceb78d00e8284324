"""Builds the optimizer, and sets its learning rates and its mode."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.config.schema.training import OptimizerConfig
from trainer.config.targets import check_arguments, describe_user_error, locate, parameters
from trainer.optim.combined import CombinedOptimizer, parts_of
from trainer.optim.groups import GroupSettings, own_optimizers, settings_of
from trainer.utils.errors import InputError

# Pitstop adds two keys to each parameter group: the group's name in checkpoints, and the ratio
# of its learning rate to `optimizer.lr`.
KIND = "kind"
RATE_RATIO = "pitstop_lr_ratio"
_WITH_FUSED_KERNEL = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_CONSTRUCTOR_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    AssertionError,
)


def build_optimizer(
    config: OptimizerConfig, named: dict[str, nn.Parameter], matrices: set[str] | None = None
) -> Optimizer:
    """Builds the optimizer over the trainable parameters, fused where torch has a kernel.

    Only `matrices` get weight decay, by default those with 2 or more dimensions. Pass their names
    if the parameters have lost their shapes.
    """
    trainable = {name: p for name, p in named.items() if p.requires_grad}
    if not trainable:
        raise InputError("the model, or a stage of its pipeline, has no trainable parameters")
    if matrices is None:
        matrices = {name for name, p in trainable.items() if p.ndim >= 2}
    groups: dict[str, dict[str, Any]] = {}
    owners: dict[str, str] = {}
    for name, parameter in trainable.items():
        settings = settings_of(config, name)
        kind = group_kind(settings, name in matrices)
        groups.setdefault(kind, _new_group(config, settings, name in matrices))
        groups[kind]["params"].append(parameter)
        owners[kind] = settings.optimizer or ""
    configs = {"": config} | own_optimizers(config)
    parts = {}
    for owner in sorted(set(owners.values())):
        # Sorted, because the stages of a DeepSpeed pipeline go through their groups together.
        own = [groups[kind] for kind in sorted(groups) if owners[kind] == owner]
        members = {parameter for group in own for parameter in group["params"]}
        in_order = [parameter for parameter in trainable.values() if parameter in members]
        section = f"param_groups.{owner}.optimizer" if owner else "optimizer"
        parts[owner] = _instantiate(section, configs[owner], own, in_order)
    optimizer = CombinedOptimizer(parts) if own_optimizers(config) else parts[""]
    _label_groups(config, optimizer, set(groups))
    return optimizer


def group_kind(settings: GroupSettings, is_matrix: bool) -> str:
    """The name of the optimizer's group for a parameter, which is also its name in checkpoints."""
    shape = "matrices" if is_matrix else "vectors"
    return f"{settings.label}/{shape}" if settings.label else shape


def _new_group(config: OptimizerConfig, settings: GroupSettings, is_matrix: bool) -> dict[str, Any]:
    group: dict[str, Any] = {KIND: group_kind(settings, is_matrix), "params": []}
    if settings.weight_decay is not None or not is_matrix:
        group["weight_decay"] = settings.weight_decay or 0.0
    if settings.lr_scale is not None:
        owner = own_optimizers(config).get(settings.optimizer or "", config)
        group["lr"] = owner.lr * settings.lr_scale
    return group


def _instantiate(
    section: str, config: OptimizerConfig, groups: list[dict[str, Any]], in_order: list[Any]
) -> Optimizer:
    """Calls the optimizer's class with `groups`, or else with their parameters `in_order`."""
    factory = locate(section, config.target)
    arguments = _arguments(section, config, factory)
    can_fuse = factory in _WITH_FUSED_KERNEL and not any(p.is_complex() for p in in_order)
    # Dampening treats a parameter's first step apart, which the kernel does only for all at once.
    if can_fuse and not arguments.get("dampening") and not {"fused", "foreach"} & set(arguments):
        arguments["fused"] = True
    scaled = any("lr" in group for group in groups)
    decayed = any(group.get("weight_decay") for group in groups)
    takes_groups = True
    try:
        try:
            optimizer = factory(groups, **arguments)
        except (AttributeError, TypeError, LookupError):
            # It takes parameters and no groups, to form groups of its own.
            optimizer = factory(in_order, **arguments)
            takes_groups = False
    except _CONSTRUCTOR_ERRORS as error:
        reason = error if is_stock(config) else describe_user_error(error)
        raise InputError(f"{section}._target_={config.target} refuses: {reason}") from None
    _require_supported_step(f"{section}._target_={config.target}", optimizer)
    if (scaled or decayed) and not takes_groups:
        raise InputError(
            f"{section}._target_={config.target} takes no parameter groups, so the lr_scale and "
            "weight_decay of param_groups cannot reach it"
        )
    if decayed and "weight_decay" not in optimizer.defaults:
        raise InputError(f"{section}._target_={config.target} has no weight_decay for param_groups")
    return optimizer


def is_stock(config: OptimizerConfig) -> bool:
    """Whether it is one of torch's own, which are known to keep our groups and a flat state."""
    return config.target.startswith("torch.optim.") and not own_optimizers(config)


def _arguments(section: str, config: OptimizerConfig, factory: Any) -> dict[str, Any]:
    accepted = parameters(factory)
    arguments = {"lr": config.lr} | {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in config.arguments.items()
    }
    if config.weight_decay is not None and (config.weight_decay or "weight_decay" in accepted):
        arguments["weight_decay"] = config.weight_decay
    check_arguments(section, factory, arguments, supplied=list(accepted)[:1])
    return arguments


def _require_supported_step(key: str, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"{key} does not make a torch optimizer")
    closure = parameters(optimizer.step).get("closure")
    if isinstance(optimizer, torch.optim.SparseAdam) or (
        closure and closure.default is closure.empty
    ):
        raise InputError(
            f"{key} needs a closure or sparse gradients; a step here gives it one dense gradient"
        )


def _label_groups(config: OptimizerConfig, optimizer: Optimizer, kinds: set[str]) -> None:
    """Gives each parameter group a unique `KIND`, and its `RATE_RATIO`."""
    taken = set()
    for number, group in enumerate(optimizer.param_groups):
        if group.get(KIND) not in kinds or group[KIND] in taken:
            group[KIND] = f"group{number}"
        taken.add(group[KIND])
        group_lr = group.get("lr", config.lr)
        if group_lr is None:  # As in transformers' Adafactor, which then picks its own.
            continue
        if group_lr and not config.lr:
            raise InputError(
                f"optimizer.lr=0, and a group of {config.target} has the rate {group_lr}; "
                "the schedule scales each group's rate as it does optimizer.lr, "
                "so set that above 0"
            )
        group[RATE_RATIO] = float(group_lr) / config.lr if config.lr else 1.0


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Sets each group's rate from `lr`, the schedule's value, keeping the group's ratio to it."""
    for group in optimizer.param_groups:
        if RATE_RATIO in group:
            group["lr"] = lr * group[RATE_RATIO]


def set_mode(optimizer: Any, training: bool) -> None:
    """Calls the optimizer's `train()` or `eval()`, if it has them.

    Schedule-free optimizers keep other weights in the model to train than to evaluate.
    """
    name = "train" if training else "eval"
    for part in parts_of(optimizer):
        if hasattr(part, name):
            getattr(part, name)()


def has_modes(optimizer: Optimizer) -> bool:
    """Whether `set_mode` changes the weights."""
    return any(hasattr(part, "eval") for part in parts_of(optimizer))
