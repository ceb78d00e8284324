"""Keeps ZeRO, which steps whole flat buffers, from changing the parameters that nothing uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.world import World
from trainer.strategies.state import MasterWeight, StateMapper
from trainer.strategies.unused import Usage
from trainer.utils.errors import InputError


class IdleWeights:
    """Undoes each optimizer step on the unused parameters and on their state."""

    def __init__(self, usage: Usage, mapper: StateMapper, trainable: set[str]) -> None:
        self._usage = usage
        self._mapper = mapper
        self._trainable = trainable
        self._used: set[str] | None = None
        self._before: list[tuple[MasterWeight, dict[str, list[Tensor]]]] = []
        mapper.optimizer.register_step_pre_hook(self._keep)
        mapper.optimizer.register_step_post_hook(self._restore)

    def require_unchanged(self) -> None:
        """Refuses a backward pass that reached other parameters than the first one did.

        ZeRO reduces gradients as they come, and has one count of steps for all of a buffer.
        """
        reached = self._usage.in_pass & self._trainable
        self._used = reached if self._used is None else self._used
        if reached != self._used:
            raise InputError(
                f"only some batches use {min(reached ^ self._used)}, and ZeRO needs all to use "
                "the same parameters; use strategy=ddp or strategy=fsdp"
            )

    def after_step(self, world: World) -> None:
        """After a load, refuses a used parameter whose count of steps is not its buffer's."""
        self.require_unchanged()  # A pipeline's passes are the engine's own.
        if self._mapper.awaits_usage:
            with world.sync_errors():
                self._mapper.set_idle(self._trainable - self._usage.in_step)

    @contextlib.contextmanager
    def switching_modes(self) -> Iterator[None]:
        """A schedule-free optimizer moves a weight towards its state, which may be all zeros."""
        self._keep_named(self._mapper.optimizer, self._mapper.without_state())
        yield
        self._restore()

    def _keep(self, optimizer: Any, *_: Any) -> None:
        self._keep_named(optimizer, self._trainable - self._usage.in_step)

    @torch.no_grad()
    def _keep_named(self, optimizer: Any, idle: set[str]) -> None:
        masters = {master for group in optimizer.param_groups for master in group["params"]}
        self._before = [
            (weight, {key: list(map(Tensor.clone, views)) for key, views in self._views(weight)})
            for weight in (self._mapper.master_weights if idle else ())
            if weight.name in idle and weight.master in masters
        ]

    @torch.no_grad()
    def _restore(self, *_: Any) -> None:
        for weight, before in self._before:
            for key, views in self._views(weight):
                for number, view in enumerate(views):
                    view.copy_(before[key][number] if key in before else torch.zeros(()))
        self._before = []

    def _views(self, weight: MasterWeight) -> list[tuple[str, list[Tensor]]]:
        """The parameter's part of its master, and of each tensor of state that is as large."""
        tensors = {"": weight.master} | self._mapper.per_weight_state(weight)
        return [
            (key, [view for _, view in weight.select(tensor).items()])
            for key, tensor in tensors.items()
        ]
