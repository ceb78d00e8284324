"""Finds the parameters that no sample of a step uses. As in plain PyTorch, they get no update."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from trainer.models.spec import spec_of
from trainer.strategies import StrategyInputs


def may_leave_unused(setup: StrategyInputs) -> bool:
    """False for our own chains of layers, which run each of them on every sample."""
    spec = spec_of(setup.model)
    return not spec.is_chain or spec.users_code or setup.task.calls_the_model


class Usage:
    """Tracks which trainable parameters this rank's backward passes reach.

    The engine adds the ranks' `flags` up within a collective that it has anyway. Only a rank that
    has missed a parameter reads the sum, so the others never wait for their device.
    """

    def __init__(self, names: Collection[str], device: torch.device) -> None:
        """`names` are those of all stages' trainable parameters."""
        self._names = list(names)
        self._device = device
        self.in_pass: set[str] = set()
        self._in_earlier_passes: set[str] = set()
        self._flags: tuple[set[str], Tensor] | None = None
        self._hooks: list[Any] = []

    def watch(self, name: str, parameter: Tensor, accumulated: bool = True) -> None:
        """Unless `accumulated`, a gradient that `torch.autograd.grad` returns counts too."""
        if parameter.requires_grad:
            hook = functools.partial(_add, self.in_pass, name)
            register = parameter.register_post_accumulate_grad_hook
            self._hooks.append((register if accumulated else parameter.register_hook)(hook))

    def close(self) -> None:
        """Removes the hooks, as the model may be the user's own object."""
        for hook in self._hooks:
            hook.remove()

    def begin_step(self) -> None:
        """Forgets what the last step has reached."""
        self.in_pass.clear()
        self._in_earlier_passes.clear()

    def begin_pass(self) -> None:
        """Empties `in_pass`."""
        self._in_earlier_passes |= self.in_pass
        self.in_pass.clear()

    @property
    def in_step(self) -> set[str]:
        """The parameters that any of the step's passes has reached here."""
        return self._in_earlier_passes | self.in_pass

    def flags(self) -> Tensor:
        """1 for each parameter that the step has reached here, and 0 for the others."""
        reached = self.in_step
        if not self._flags or self._flags[0] != reached:
            values = [float(name in reached) for name in self._names]
            flags = torch.tensor(values, pin_memory=self._device.type == "cuda")
            self._flags = (reached, flags.to(self._device, non_blocking=True))
        return self._flags[1]

    def unused(self, missed: set[str], summed_flags: Any) -> set[str]:
        """Those of the parameters `missed` here that the other ranks have missed too."""
        if not missed:
            return missed
        flags = zip(self._names, summed_flags.tolist(), strict=True)
        return missed - {name for name, flag in flags if flag}


def _add(reached: set[str], name: str, tensor: Tensor | None) -> None:
    if tensor is not None:
        reached.add(name)
