"""What all engines do alike: the frame of a step, evaluation, and access to the state."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.checkpoint.format import AVERAGE
from trainer.checkpoint.saved import SavedState
from trainer.data.batching.loader import Batch, MicroBatch
from trainer.distributed.shards import LocalShards
from trainer.optim.average import WeightAverage
from trainer.optim.checks import trainable_shapes
from trainer.optim.optimizer import has_modes, set_mode
from trainer.strategies import Replica, StepResult, StrategyInputs
from trainer.strategies.buffers import BufferSync, BufferValues
from trainer.strategies.expert_load import rebalance
from trainer.strategies.passes.objective import NO_INPUT, Objective, global_count
from trainer.strategies.split import batch_split
from trainer.strategies.state import StateMapper
from trainer.strategies.unused import Usage
from trainer.utils.errors import InputError


class Strategy(abc.ABC):
    """Trains a model under one kind of parallelism.

    An engine's constructor sets the attributes below, and it implements `_step`.
    Every method but `replica` is called by all ranks together.
    """

    # The stages that this rank runs, in order. Without a pipeline there is one.
    objectives: list[Any]
    mapper: StateMapper
    buffers: BufferSync
    # The engine's schedule over the stages, if there are several. It has `run(batch, training)`.
    pipeline: Any = None

    def __init__(self, setup: StrategyInputs) -> None:
        self.setup = setup
        self.trainable_shapes = trainable_shapes(setup.model)
        self.batch_split = batch_split(setup)
        # It stays empty unless the engine has it watch the parameters.
        self.usage = Usage(self.trainable_shapes, setup.world.device)
        self.average: WeightAverage | None = None
        self._training: bool | None = None
        # Whether the task gives several losses. The first step shows it.
        self._several_losses: bool | None = False if setup.task.is_default else None

    @abc.abstractmethod
    def _step(self, batch: Batch, count: Tensor, lr: float, logged: bool) -> StepResult:
        """Runs both passes on a batch of `count` targets over all ranks, and updates."""

    def _forward_stage(self, objective: Objective, x: Any) -> Any:
        """Runs one stage by itself, outside any schedule."""
        return objective(x)

    def _after_forward(self) -> None:  # noqa: B027
        """Cleans up after forward passes that no backward pass follows."""

    def weights_changed(self) -> None:  # noqa: B027
        """Makes the model compute with what has been written into the shards of `weights`."""

    def close(self) -> None:
        """Undoes its changes to the model's modules."""
        for objective in self.objectives:
            objective.batch_norms.close()
        self.usage.close()

    def replica(self) -> Replica | None:
        """The complete state, if this rank is known to hold it without any other rank.

        It is called after a failure, from any thread.
        """
        return None

    def start_average(self, decay: float) -> None:
        """Keeps an average of the weights from now on."""
        if has_modes(self.mapper.optimizer):
            raise InputError("this optimizer averages the weights by itself; remove train.ema")
        self.average = WeightAverage(decay, self.weights, self.trainable_shapes)

    def step(self, batch: Batch, lr: float, logged: bool) -> StepResult:
        """Takes one optimizer step. The loss is summed over ranks only if the step is `logged`."""
        self.set_mode(training=True)
        if self.setup.task.whole_batch:
            self._prepare_whole_batch(batch)
        for objective in self.objectives:
            objective.batch_norms.begin_step()
        self.usage.begin_step()
        result = self._step(batch, global_count(batch, self.setup), lr, logged)
        if self.average:
            self.average.update()
        self.setup.pass_counter.mark()
        return result

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        """This rank's part of the task's sums on `batch`. Those of all ranks have to be added."""
        self.set_mode(training=False)
        last = self.objectives[-1]
        with self._evaluating():
            self._forward(batch)
            if last.whole_batch:
                last.keep_whole_batch(last.whole_batch.score(batch.micro_batches))
        return last.take_sums()

    def call(self, inputs: Any) -> Any:
        """The model's outputs for this rank's `inputs`, in evaluation mode, with no gradient."""
        self.set_mode(training=False)
        dims = self.setup.dims
        mine = {objective.stage: objective for objective in self.objectives}
        (x,) = NO_INPUT
        # New shapes would make compiled blocks compile again, and change their graphs for training.
        with (
            self._evaluating(),
            torch.compiler.set_stance("force_eager"),
            self._forward_only("call"),
        ):
            for stage in range(len(mine) * dims.pp):
                if stage in mine:
                    mine[stage].micro = MicroBatch(inputs, None, samples=1, count=0, seed=0)
                    x = self._forward_stage(mine[stage], x)
                if dims.pp > 1:
                    x = self._from_stage(stage, x if stage in mine else None)
        return x

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the model computes with the average of its weights, if there is one."""
        if not self.average:
            yield
            return
        self.average.swap()
        self.weights_changed()
        yield
        # Not after an error: this rank then ends, and must not wait for the others.
        self.average.swap()
        self.weights_changed()

    def set_mode(self, training: bool) -> None:
        """Switches a schedule-free optimizer, which has other weights to train than to evaluate."""
        if training != self._training and has_modes(self.mapper.optimizer):
            self._switch_mode(training)
            self.weights_changed()
        self._training = training

    def _switch_mode(self, training: bool) -> None:
        set_mode(self.mapper.optimizer, training)

    def weights(self) -> dict[str, LocalShards]:
        """This rank's shards of the fp32 weights, by their names in the unwrapped model."""
        return self.mapper.weights()

    def state(self) -> dict[str, Any]:
        """This rank's shards of the state, under the names of `trainer.checkpoint.format`."""
        self.set_mode(training=False)
        return self.mapper.collect() | self._average_by_key(None)

    def load(self, saved: SavedState) -> None:
        """Replaces weights, optimizer state and average. A missing average starts afresh."""
        self.mapper.restore(saved)
        self._training = None
        self.weights_changed()
        if self.average:
            self.average.reset()
            saved.read({k: v for k, v in self._average_by_key(saved).items() if k in saved.tensors})

    def _average_by_key(self, saved: SavedState | None) -> dict[str, LocalShards]:
        if not self.average:
            return {}
        return {
            AVERAGE + weight.stored(saved).name: self.average.shards[weight.name]
            for weight in self.mapper.master_weights
            if weight.name in self.average.shards
        }

    def _finish_step(
        self, before: BufferValues, grad_norm: Tensor, count: Tensor, logged: bool
    ) -> StepResult:
        """Merges the running statistics, rebalances the experts and adds up the losses.

        If `grad_norm` is not finite, the buffers go back to what they were `before` the step.
        """
        for objective in self.objectives:
            objective.batch_norms.merge(self.buffers.group)
        load = rebalance([objective.expert_load for objective in self.objectives], self.setup)
        self.buffers.sync_after_step(before, grad_norm)
        loss, other_losses = self._mean_losses(count, logged)
        return StepResult(loss, grad_norm, other_losses | load)

    def _mean_losses(self, count: Tensor, logged: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The step's `loss`, and if it is `logged` the task's other losses, over all ranks."""
        world = self.setup.world
        sums = self.objectives[-1].take_sums()
        if self._several_losses is None:
            self._several_losses = world.any_rank(len(sums) > 1)
        if len(sums) > 1 and not self._several_losses:
            raise InputError(
                f"the task {self.setup.task.name} now returns several losses, and in the first "
                "step it returned one; return the same entries for every batch"
            )
        if not (logged and self._several_losses):
            loss = sums["loss"] / count if sums else torch.zeros_like(count)
            return world.all_reduce_sum(loss.float()) if logged else loss, {}
        # Only the last stage knows the names.
        names = sorted({name for some in world.all_gather_object(list(sums)) for name in some})
        values = torch.stack([sums.get(name, 0 * count).float() for name in names]) / count
        losses = dict(zip(names, world.all_reduce_sum(values), strict=True))
        return losses.pop("loss"), losses

    def _prepare_whole_batch(self, batch: Batch) -> None:
        """Finds the gradient of each output by an extra forward pass, unless one pass sees all."""
        last = self.objectives[-1]
        last.whole_batch.in_one_pass = len(batch.micro_batches) == 1 and self.setup.dims.pp == 1
        if last.whole_batch.in_one_pass:
            return
        buffers = self.buffers.snapshot()
        with torch.no_grad():
            self._forward(batch)
        self.buffers.restore(buffers)
        last.keep_whole_batch(last.whole_batch.differentiate(batch.micro_batches))

    def _forward(self, batch: Batch) -> None:
        """Runs only the forward pass of each micro-batch, through all stages."""
        with self._forward_only("collect" if self.setup.task.whole_batch else "loss"):
            if self.pipeline:
                self.pipeline.run(batch, training=False)
                return
            (objective,) = self.objectives
            for micro in batch.micro_batches:
                objective.micro = micro
                self._forward_stage(objective, *NO_INPUT)

    def _from_stage(self, stage: int, x: Any) -> Any:
        """Hands `x` from the rank that runs `stage` to the other ranks of its pipeline."""
        world = self.setup.world
        pipeline = next(ranks for ranks in self.setup.dims.groups("pp") if world.rank in ranks)
        everywhere = world.all_gather_object(tree_map_only(Tensor, Tensor.cpu, x))
        x = everywhere[pipeline[stage % len(pipeline)]]
        return tree_map_only(Tensor, lambda tensor: tensor.to(world.device), x)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients. On exit each module gets its own mode back."""
        modes = [(module, module.training) for one in self.objectives for module in one.modules()]
        for objective in self.objectives:
            objective.training = False
            objective.layers.eval()
        with torch.no_grad():
            yield
        for module, training in modes:
            module.training = training

    @contextlib.contextmanager
    def _forward_only(self, mode: str) -> Iterator[None]:
        """For passes that no backward pass follows, with the objectives in this `mode`."""
        for objective in self.objectives:
            objective.mode = mode
        try:
            yield
            self._after_forward()
        finally:
            for objective in self.objectives:
                objective.mode = "loss"
