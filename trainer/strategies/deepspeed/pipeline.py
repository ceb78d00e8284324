"""Presents our stages to DeepSpeed's pipeline engine."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn

from trainer.data.batching.loader import Batch
from trainer.optim.groups import STAND_IN
from trainer.strategies.passes.objective import Objective


class _ParameterHolder(nn.Module):
    """A layer that does nothing but show parameters to the engine."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            self.register_parameter(f"weight{index}", parameter)

    def forward(self, x: Any) -> Any:
        """Returns `x` unchanged."""
        return x


class Pipeline:
    """This rank's stage as a DeepSpeed `PipelineModule`, with placeholders for other stages."""

    # Set once it has been built around `module`.
    engine: Any

    def __init__(
        self, objective: Objective, tied: list[nn.Parameter], topology: Any, groups: dict[str, int]
    ) -> None:
        """`groups` has one parameter's name and dimensions for each group of the optimizer."""
        stages = topology.get_dim("pipe")
        # Stages reduce the norm together once per optimizer group, so each needs every group.
        self.dummy_parameters = {
            name + STAND_IN: nn.Parameter(torch.zeros([1] * ndim, device=objective.device))
            for name, ndim in groups.items()
        }
        # The engine sums the gradients of a tied layer, and counts them in the norm once.
        names = [f"weight{index}" for index in range(len(tied))]
        tie = TiedLayerSpec("tied", _ParameterHolder, tied, tied_weight_attr=names)
        layers = []
        for stage in range(stages):
            layers += [
                tie if tied and stage in (0, stages - 1) else nn.Identity(),
                _ParameterHolder(list(self.dummy_parameters.values())),
                objective if stage == objective.stage else nn.Identity(),
            ]
        with torch.no_grad():  # It broadcasts tied weights, which autograd would record.
            self.module = PipelineModule(
                layers, topology=topology, loss_fn=lambda loss, _: loss, partition_method="uniform"
            )
        self.module.get_tied_weights_and_groups = functools.partial(
            _with_accumulated_gradients, self.module.get_tied_weights_and_groups
        )
        self._placeholder = torch.zeros(1, dtype=torch.long, device=objective.device)
        objective.register_forward_pre_hook(self._set_micro_batch)

    def run(self, batch: Batch, training: bool) -> None:
        """Runs all micro-batches of `batch`. If `training`, the engine also steps the optimizer."""
        self._micro_batches = iter(batch.micro_batches)
        placeholders = iter([(self._placeholder, self._placeholder)] * len(batch.micro_batches))
        if training:
            self.engine.train_batch(placeholders)
        else:
            self.engine.eval_batch(placeholders, reduce_output=None, bcast_loss=False)

    def _set_micro_batch(self, objective: Any, args: tuple) -> None:
        """A forward pre-hook that sets the next micro-batch; the engine has placeholders."""
        if objective.mode != "call":  # Otherwise the engine is not running.
            objective.micro = next(self._micro_batches)


def _with_accumulated_gradients(tied: Any) -> list[tuple[Any, Any]]:
    """The engine sums tied weights' `grad`, which is None where ZeRO accumulates in fp32."""
    pairs = []
    for weight, group in tied():
        in_fp32 = getattr(weight, "grad_accum", None)
        pairs.append((weight if in_fp32 is None else SimpleNamespace(grad=in_fp32), group))
    return pairs
