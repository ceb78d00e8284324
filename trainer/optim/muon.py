"""Muon, which orthogonalises each matrix's momentum, and how a run shares the work with AdamW."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema.training import MUON, OptimizerConfig
from trainer.optim.groups import GroupedOptimizerConfig, GroupSettings, own_optimizers, settings_of
from trainer.utils.errors import InputError, suggest

# Of the Newton-Schulz iteration, as Muon's authors have tuned them.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MUON_KEYS = ("momentum", "nesterov", "ns_steps")
_ADAMW_KEYS = ("betas", "eps")
# Behind a group's name, this names its matrices that Muon takes.
_SUFFIX = "+muon"


class Muon(Optimizer):
    """Steps matrices, and stacks of them one by one, by their orthogonalised momentum.

    An update is scaled to the size of AdamW's, so that both take one rate and one weight decay.
    Like torch's fused optimizers, it can unscale the gradients and skip a step on the device.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        if not (0 <= momentum < 1 and type(ns_steps) is int and 0 < ns_steps < 100):
            raise ValueError("momentum must be from 0 to below 1, and ns_steps from 1 to 99")
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, settings | {"nesterov": nesterov})
        self.ns_steps = ns_steps
        # The type that the iteration runs in, if not that of the weights.
        self.dtype: torch.dtype | None = None
        # Applies a function to the whole matrices, given this rank's parts of them by parameter.
        self.on_whole: Callable[[dict[Tensor, Tensor], Any], dict[Tensor, Tensor]] = _on_local

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Takes one step."""
        members = [(group, p) for group in self.param_groups for p in group["params"]]
        moving = [(group, p) for group, p in members if p.grad is not None]
        momenta = {p: self._momentum(group, p).to(self.dtype or p.dtype) for group, p in moving}
        updates = self.on_whole(momenta, self._direction) if momenta else {}
        for group, parameter in moving:
            rate = self._unless_skipped(group["lr"], parameter)
            parameter.mul_(1 - rate * group["weight_decay"]).addcmul_(updates[parameter], -rate)

    def _momentum(self, group: dict[str, Any], parameter: Any) -> Tensor:
        """Updates the running mean of the gradient, and returns what is to be orthogonalised."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        gradient = parameter.grad / (1 if self.grad_scale is None else self.grad_scale)
        if self.found_inf is not None:
            gradient.masked_fill_(self.found_inf.bool(), 0)
        share = self._unless_skipped(1 - group["momentum"], parameter)
        mean = state["momentum_buffer"].lerp_(gradient, share)
        return gradient.lerp_(mean, group["momentum"] if group["nesterov"] else 1.0)

    def _unless_skipped(self, factor: float, like: Tensor) -> Tensor:
        value = torch.full((), factor, dtype=like.dtype, device=like.device)
        return value if self.found_inf is None else value * (1 - self.found_inf)

    def _direction(self, matrices: Tensor) -> Tensor:
        return orthogonalise(matrices, self.ns_steps) * (0.2 * math.sqrt(max(matrices.shape[-2:])))


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Moves the singular values of each matrix in the last two dimensions towards 1."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if is_tall else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(matrices.shape)


def _on_local(parts: dict[Tensor, Tensor], function: Any) -> dict[Tensor, Tensor]:
    return {parameter: function(whole) for parameter, whole in parts.items()}


def with_muon(config: OptimizerConfig, matrices: Collection[str]) -> OptimizerConfig:
    """Turns each `optimizer=muon` into two optimizers: Muon for `matrices`, and AdamW."""
    assert isinstance(config, GroupedOptimizerConfig)
    owners = {"": config} | config.optimizers
    settings = dict(config.settings)
    for owner, given in list(owners.items()):
        if given.target != MUON:
            continue
        section = f"param_groups.{owner}.optimizer" if owner else "optimizer"
        owners[owner], owners[owner + _SUFFIX] = _split(section, given)
        own = {name: settings.get(name, GroupSettings()) for name in matrices}
        own = {name: one for name, one in own.items() if (one.optimizer or "") == owner}
        if not own:
            raise InputError(
                f"{section} is Muon, which takes the matrices of the model's blocks, and it has "
                "none to train; name the blocks in train.blocks, or use optimizer=adamw"
            )
        for name, one in own.items():
            settings[name] = one._replace(label=one.label + _SUFFIX, optimizer=owner + _SUFFIX)
    main = owners.pop("")
    return replace(
        config, target=main.target, arguments=main.arguments, settings=settings, optimizers=owners
    )


def _split(section: str, given: OptimizerConfig) -> tuple[OptimizerConfig, OptimizerConfig]:
    known = (*_MUON_KEYS, *_ADAMW_KEYS)
    for key in given.arguments.keys() - set(known):
        hint = suggest(key, known, prefix=f"{section}.")
        raise InputError(f"unknown key {section}.{key}: Muon takes no such argument; {hint}")

    def part(target: str, keys: tuple[str, ...]) -> OptimizerConfig:
        arguments = {key: value for key, value in given.arguments.items() if key in keys}
        return OptimizerConfig(target, given.lr, given.weight_decay, arguments)

    adamw = part("torch.optim.AdamW", _ADAMW_KEYS)
    muon = part(MUON, _MUON_KEYS)
    try:
        Muon([torch.zeros(1, 1)], **muon.arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"in {section}: {error}") from None
    return adamw, muon


def takes_muon(config: OptimizerConfig, parameter: str) -> bool:
    """Whether `with_muon` has given this parameter to Muon."""
    return (settings_of(config, parameter).optimizer or "").endswith(_SUFFIX)


def uses_muon(config: OptimizerConfig) -> bool:
    """Whether `with_muon` has given Muon any parameter, on whichever rank."""
    return any(one.target == MUON for one in own_optimizers(config).values())
