"""Tries the optimizer on small stand-ins for the weights, to refuse early what would fail."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config.schema import Config
from trainer.config.schema.training import OptimizerConfig
from trainer.config.secrets import redact_config
from trainer.config.tree import Tree, section_from
from trainer.optim.groups import own_optimizers, settings_of, with_groups
from trainer.optim.muon import takes_muon
from trainer.optim.optimizer import (
    KIND,
    build_optimizer,
    group_kind,
    has_modes,
    is_stock,
    set_lr,
    set_mode,
)
from trainer.optim.state import OptimizerState
from trainer.utils.errors import InputError, brief, either
from trainer.utils.seeds import seed_all

Shapes = dict[str, torch.Size]
# The rows and columns of a stand-in, and the ranks over which it is sharded.
_SIDE = 8
_RANKS = 4
# Enough for an optimizer that does something else every few steps.
_STEPS = 7


def trainable_shapes(model: nn.Module) -> Shapes:
    """The shape of each parameter that requires a gradient, by name."""
    return {name: p.shape for name, p in model.named_parameters() if p.requires_grad}


def _stand_in_shape(ndim: int) -> list[int]:
    """A small shape with `ndim` dimensions. A scalar's stand-in is a vector."""
    if ndim < 2:
        return [_SIDE]
    return [_SIDE, _SIDE] + [1] * (ndim - 2)


class _Trial:
    """An optimizer over stand-ins. Every trial has the same weights and the same gradients."""

    def __init__(
        self,
        config: OptimizerConfig,
        shapes: Shapes | None,
        take_shard: Callable[[Tensor], Tensor] = torch.clone,
        zero: int = 0,
    ) -> None:
        """`take_shard` picks its part of each weight. `zero` is the ZeRO stage to imitate, or 0."""
        if not shapes or is_stock(config):  # These treat all weights alike.
            shapes = {"matrix": torch.Size([1, 1])}
        self._sizes = {name: _stand_in_shape(len(shape)) for name, shape in shapes.items()}
        self._take_shard = take_shard
        self._zero = zero
        self.named = {name: nn.Parameter(values) for name, values in self._random_values(0).items()}
        self.optimizer = build_optimizer(config, self.named)
        if zero:
            self._flatten_like_zero()
        self.state = OptimizerState(self.optimizer)

    def _flatten_like_zero(self) -> None:
        """Imitates ZeRO, which swaps the parameters for flat masters and builds Adagrad anew."""
        masters = {p: nn.Parameter(p.detach().flatten()) for p in self.named.values()}
        self.named = {name: masters[parameter] for name, parameter in self.named.items()}
        for group in self.optimizer.param_groups:
            group["params"] = [masters[parameter] for parameter in group["params"]]
        if isinstance(self.optimizer, torch.optim.Adagrad):
            groups = self.optimizer.param_groups
            defaults = self.optimizer.defaults
            self.optimizer = torch.optim.Adagrad(groups, **defaults)

    def _random_values(self, seed: int) -> dict[str, Tensor]:
        """Random values for each stand-in, the same for the same `seed`."""
        generator = torch.Generator().manual_seed(seed)
        drawn = {}
        for name, size in self._sizes.items():
            # Rows of different magnitude expose an optimizer that looks at more than one element.
            scale = torch.arange(1.0, _SIDE + 1).view(-1, *[1] * (len(size) - 1))
            drawn[name] = self._take_shard(torch.randn(size, generator=generator) * scale)
        return drawn

    def run(self, steps: range) -> list[Tensor]:
        """Takes these steps, and returns the weights after them, flattened."""
        set_lr(self.optimizer, 0.1)
        set_mode(self.optimizer, training=True)
        for step in steps:
            seed_all(step)
            for name, gradient in self._random_values(1 + step).items():
                self.named[name].grad = gradient.view_as(self.named[name])
            self._step()
        return [parameter.detach().flatten().clone() for parameter in self.named.values()]

    def _step(self) -> None:
        """Steps once, or as ZeRO does: once for each group, and in stage 3 for each sub-group."""
        optimizer = self.optimizer
        groups = self.optimizer.param_groups
        if not self._zero:
            optimizer.step()
        elif self._zero < 3:
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
            optimizer.param_groups = groups
        else:
            group_params = [group["params"] for group in groups]
            for master in self.named.values():
                for group, parameters in zip(groups, group_params, strict=True):
                    group["params"] = [master] if master in set(parameters) else []
                optimizer.step()
            for group, parameters in zip(groups, group_params, strict=True):
                group["params"] = parameters

    def load_from(self, other: "_Trial") -> None:
        """Copies the weights and the optimizer state of `other`, as a resume does."""
        for target, source in zip(self.named.values(), other.named.values(), strict=True):
            target.detach().copy_(source.detach())
            self.state.put(target, copy.deepcopy(other.state.of(source)))
        self.state.put_in_groups(copy.deepcopy(other.state.in_groups()))
        self.state.put_shared(copy.deepcopy(other.state.shared()))


def _all_close(left: list[Tensor], right: list[Tensor]) -> bool:
    return torch.allclose(torch.cat(left), torch.cat(right), atol=1e-5, equal_nan=True)


def require_elementwise(
    config: OptimizerConfig, key: str, shapes: Shapes | None = None, zero: int = 0
) -> None:
    """Refuses an optimizer that gives other results on shards than on whole weights.

    `key` is the setting that shards them, for the message. `zero` is the ZeRO stage, or 0.
    """
    # Our Muon puts its matrices together again.
    shapes = shapes and {n: shape for n, shape in shapes.items() if not takes_muon(config, n)}
    trials = [
        _Trial(config, shapes, lambda full, rank=rank: full.chunk(_RANKS)[rank].clone(), zero)  # type: ignore[misc]
        for rank in range(_RANKS)
    ]
    try:
        expected = _Trial(config, shapes).run(range(_STEPS))
        by_rank = [trial.run(range(_STEPS)) for trial in trials]
        same = _all_close(expected, [torch.cat(shards) for shards in zip(*by_rank, strict=True)])
    except (RuntimeError, ValueError, LookupError, AssertionError, AttributeError, TypeError):
        same = False
    # For a tensor that belongs to no parameter, a checkpoint could not tell whose shards it holds.
    shared = trials[0].state.shared().values()
    has_shared_tensors = any(torch.is_tensor(value) and value.ndim for value in shared)
    # Between steps, stage 3 leaves the groups empty, so there would be no weights to switch.
    switches_weights = zero == 3 and has_modes(trials[0].optimizer)
    if not same or has_shared_tensors or switches_weights:
        raise InputError(
            f"{_named(config)} looks at whole matrices or whole steps, and {key} "
            "gives it parts; use strategy=ddp, or an element-wise optimizer such as AdamW"
        )


def require_same_groups(
    config: OptimizerConfig, key: str, shapes: Shapes, built: Optimizer, named: dict[str, Any]
) -> None:
    """Refuses an optimizer that groups parameters differently once the model is split.

    `built` has seen shards or one stage. It must treat them as it would the whole model.
    """
    if is_stock(config):
        return
    unsharded = {
        name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()
    }
    expected = _group_settings(build_optimizer(config, unsharded), unsharded)
    actual = _group_settings(built, named)
    for name in named.keys() & shapes.keys():
        if expected.get(name) != actual.get(name):
            raise InputError(
                f"{_named(config)} groups {name} by its shape or its place, "
                f"which {key} changes; use strategy=ddp"
            )


def _group_settings(optimizer: Optimizer, named: dict[str, Any]) -> dict[str, str]:
    """The settings of each parameter's group as text, by the parameter's name."""
    names = {parameter: name for name, parameter in named.items()}
    return {
        names.get(parameter, ""): repr(
            {k: v for k, v in group.items() if k not in ("params", KIND)}
        )
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def require_resumable(config: OptimizerConfig, shapes: Shapes) -> None:
    """Refuses an optimizer that keeps state where a checkpoint would not find it.

    It stops a trial half way, and goes on from what a checkpoint would hold.
    """
    if is_stock(config):
        return
    try:
        uninterrupted = _Trial(config, shapes)
        resumed = _Trial(config, shapes)
        uninterrupted.run(range(_STEPS))
    except Exception:  # It needs the real shapes, so stand-ins cannot tell.
        return
    resumed.load_from(uninterrupted)
    later = range(_STEPS, 2 * _STEPS)
    try:
        same = _all_close(uninterrupted.run(later), resumed.run(later))
    except (RuntimeError, LookupError, AttributeError, TypeError):
        same = False
    if not same:
        raise InputError(
            f"{_named(config)} keeps state where a checkpoint cannot find it, so "
            "a restart would change the result; keep it in self.state or self.param_groups"
        )


def require_same_state(stored_config: Tree, config: Config, model: nn.Module) -> None:
    """Refuses changed optimizer settings or groups if they need state that the checkpoint lacks.

    Any other change is allowed at a resume.
    """
    before = with_groups(
        section_from("optimizer", stored_config["optimizer"]),
        section_from("param_groups", stored_config.get("param_groups", {})),
        model,
    )
    now = with_groups(config.optimizer, config.param_groups, model)
    shapes = trainable_shapes(model)
    old = _arguments_by_key(before)
    new = _arguments_by_key(now)
    changed = sorted(key for key in old | new if old.get(key) != new.get(key))
    moved = [n for n in shapes if settings_of(before, n).label != settings_of(now, n).label]
    if not changed and not moved:
        return
    try:
        stored = _Trial(before, shapes)
        stored.run(range(1))
    except Exception:  # Stand-ins cannot tell.
        return
    counting = {kind for kind, _ in stored.state.in_groups()}
    for name in moved:
        if group_kind(settings_of(before, name), len(shapes[name]) >= 2) in counting:
            raise InputError(
                f"cannot resume with {name} in another of param_groups: {_named(now)} keeps "
                "counters in each group. Undo that, or start a new run.dir with train.init_from"
            )
    if not changed:
        return
    resumed = _Trial(now, shapes)
    resumed.load_from(stored)
    try:
        resumed.run(range(1, 2))
    except (RuntimeError, LookupError, TypeError, AttributeError) as error:
        keys = ", ".join(changed)
        raise InputError(
            f"cannot resume with another {keys}: the checkpoint lacks the state for it "
            f"({brief(error)}). Undo that, or start a new run.dir with train.init_from"
        ) from None


def _arguments_by_key(config: OptimizerConfig) -> dict[str, Any]:
    """The arguments of all optimizers by config key, as a stored config has them."""
    own = {f"param_groups.{name}.optimizer": one for name, one in own_optimizers(config).items()}
    return {
        f"{section}.{key}": value
        for section, one in ({"optimizer": config} | own).items()
        for key, value in redact_config(one.arguments).items()
    }


def _named(config: OptimizerConfig) -> str:
    """The key and the value that name the optimizer, for a message."""
    own = own_optimizers(config).items()
    others = [f"param_groups.{name}.optimizer._target_={one.target}" for name, one in own]
    return either([f"optimizer._target_={config.target}", *others])
