"""From summed losses to new weights: scaling, clipping, and skipping what is not finite."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.combined import parts_of
from trainer.optim.muon import Muon
from trainer.optim.optimizer import set_lr

_GROWTH_INTERVAL = 2000


class LossScale:
    """fp16's dynamic loss scale, kept on the device. In other precisions it stays 1."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dynamic = dtype == torch.float16
        self.device = device
        self.restore(None)

    def restore(self, saved: dict | None) -> None:
        """Sets the scale from what `state` returned, or to its initial value for None."""
        state = saved if self.dynamic and saved else {}
        value = state.get("value", 2.0**16 if self.dynamic else 1.0)
        self.value = torch.tensor(value, device=self.device)
        self._good_steps = torch.tensor(state.get("good_steps", 0), device=self.device)

    def update(self, found_inf: Tensor) -> None:
        """Halves the scale after a step that was not finite, and doubles it after a good run."""
        if self.dynamic:
            # A mask resets the count, since an `if` would make the host wait for the device.
            good_steps = (self._good_steps + 1) * ~found_inf
            grown = torch.where(good_steps == _GROWTH_INTERVAL, self.value * 2, self.value)
            self.value = torch.where(found_inf, self.value / 2, grown).clamp(1, 2.0**32)
            self._good_steps = good_steps % _GROWTH_INTERVAL

    def state(self) -> dict | None:
        """The values to store in a checkpoint, or None if the scale is not dynamic."""
        if not self.dynamic:
            return None
        return {"value": self.value.item(), "good_steps": self._good_steps.item()}


def weighted(loss: Tensor, weight: Tensor | float) -> Tensor:
    """`loss * weight`, such that a loss that is not finite has a gradient that is not finite.

    An infinite loss can otherwise have a finite gradient. This way the gradient's reduction tells
    all ranks.
    """
    return loss * (weight + 0 * loss.detach())


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of all elements, as an fp32 scalar."""
    if not tensors:
        return torch.zeros((), device=device)
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        tensors = [(torch.view_as_real(t) if t.is_complex() else t).float() for t in tensors]
    if device.type == "cuda":
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).square().sum()
    # On CPU a dot product is faster than torch's norm, and loses fewer digits on large tensors.
    return (
        torch.stack([values.dot(values) for values in map(Tensor.flatten, tensors)]).sum().float()
    )


def _has_fused_kernel(optimizer: Optimizer) -> bool:
    """Whether its kernel can clip the gradients, and skip a step, by itself."""
    # A hook or a subclass expects to see the clipped gradients, and no step that is skipped.
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if isinstance(optimizer, Muon):
        return True
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and not hooked
        and all(group.get("fused") for group in optimizer.param_groups)
        and getattr(optimizer, "_step_supports_amp_scaling", False)
    )


def _start_late_momenta(optimizer: Optimizer) -> None:
    """Fused SGD fails unless all of a group's parameters have momentum, or none."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else ():
        moving = [parameter for parameter in group["params"] if parameter.grad is not None]
        late = [p for p in moving if optimizer.state.get(p, {}).get("momentum_buffer") is None]
        for parameter in late if group["fused"] and len(late) < len(moving) else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class Updater:
    """Unscales and clips the gradients and steps the optimizer, unless they are not finite.

    With a fused optimizer the host never waits to learn if they are finite.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Iterable[Tensor],
        clip: float | None,
        loss_scale: LossScale,
    ) -> None:
        """`parameters` are all that get gradients, whether the optimizer has taken them or not."""
        self.optimizer = optimizer
        self.clip = clip
        self.loss_scale = loss_scale
        self._parameters = list(parameters)
        self._stepped: set[Tensor] = set()
        self._fused = all(map(_has_fused_kernel, parts_of(optimizer)))

    def state_replaced(self) -> None:
        """Notes that a load may have taken some parameters' state away."""
        self._stepped.clear()

    def apply(self, gradients: list[Tensor], scaled_norm: Tensor, lr: float) -> Tensor:
        """Steps with `gradients`, which still carry the loss scale. Returns their true norm."""
        norm = scaled_norm / self.loss_scale.value
        found_inf = ~norm.isfinite()
        divisor = self.loss_scale.value
        if self.clip:
            divisor = divisor * ((norm + 1e-6) / self.clip).clamp(min=1)
        divisor = divisor.to(self._parameters[0].device)  # With offload, that is the host.
        set_lr(self.optimizer, lr)
        # A first step that its kernel skipped would leave state behind, in SGD uninitialised.
        new = [p for p in self._parameters if p.grad is not None and p not in self._stepped]
        kernel_skips = self._fused and divisor.is_cuda and not new
        if gradients and (kernel_skips or not found_inf.item()):
            for part in parts_of(self.optimizer) if new else ():
                _start_late_momenta(part)
            self._step(gradients, divisor, found_inf.float() if kernel_skips else None)
            self._stepped.update(new)
        for parameter in self._parameters:
            parameter.grad = None
        self.loss_scale.update(found_inf)
        return norm

    def _step(self, gradients: list[Tensor], divisor: Tensor, skip: Tensor | None) -> None:
        optimizer: Any = self.optimizer
        if self._fused:
            # The kernel divides as it reads, which saves a pass over the gradients.
            optimizer.grad_scale = divisor
            optimizer.found_inf = skip
        else:
            torch._foreach_div_(gradients, divisor)
        optimizer.step()
