"""The parallelism strategies behind one base class. Each module has `build(config, setup)`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.config.schema.training import OptimizerConfig, TrainConfig
from trainer.data.batching.loader import NormGroups
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.models.attention.kernel import AttentionKernel
from trainer.models.weight_use import WeightUse
from trainer.optim.update import LossScale
from trainer.tasks.task import Task
from trainer.utils.pass_counter import PassCounter
from trainer.utils.step_timer import StepTimer


@dataclass(frozen=True)
class StrategyInputs:
    """Everything that a strategy is built from, apart from its own section of the config."""

    # Unsharded, and on the CPU. Parameters on the meta device are still to be initialised.
    model: nn.Module
    task: Task
    optimizer: OptimizerConfig
    train: TrainConfig
    world: World
    dims: ParallelDims
    dtype: torch.dtype
    micro_batch: int
    norm_groups: NormGroups | None
    loss_scale: LossScale
    step_timer: StepTimer
    pass_counter: PassCounter
    attention: AttentionKernel
    # A batch of inputs.
    example: Any
    # Whether `load` will follow, so that initial weights need not be generated.
    resuming: bool
    # The settings from the user's own config file for the engine, such as DeepSpeed's JSON.
    engine_settings: dict[str, Any]
    weight_use: WeightUse
    # What a strategy has to tell the user. Each line is shown after the step in which it is added.
    notices: list[str]
    # Whether the loader gives micro-batches of ever new shapes.
    varying_shapes: bool = False
    # Whether this launch has trained before, so that the optimizer need not be tried out again.
    proven: bool = False


class StepResult(NamedTuple):
    """The loss and gradient norm of a step, on the device. Reading one waits for the step."""

    # The mean over the global batch if the step is logged, else only this rank's term of it.
    loss: Tensor
    # Global, before clipping. If it is not finite, the step changed nothing.
    grad_norm: Tensor
    # The task's further losses, as `loss_NAME`, if the step is logged, and the experts' load.
    others: dict[str, Tensor]

    def numbers(self) -> dict[str, float]:
        """All of it by the names of the metrics. This waits for the device."""
        named = {"loss": self.loss, "grad_norm": self.grad_norm} | self.others
        return {name: value.item() for name, value in named.items()}


class Replica(NamedTuple):
    """A complete state, after the step that gave `result` and ended at position `samples`."""

    state: dict[str, Any]
    samples: int
    result: StepResult
