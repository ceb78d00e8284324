"""The module that every engine runs: a model, or a stage of one, with its task."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from trainer.data import IGNORE
from trainer.data.batching.loader import Batch, MicroBatch
from trainer.models import call, without_penalty
from trainer.models.spec import spec_of
from trainer.models.stages import Stage
from trainer.optim.update import weighted
from trainer.strategies import StrategyInputs, compiling, context
from trainer.strategies.expert_load import LoadCounter
from trainer.strategies.passes.batch_norm import BatchNorms
from trainer.strategies.passes.chunked_head import ChunkedHead
from trainer.strategies.passes.target_rows import TargetRows
from trainer.strategies.passes.whole_batch import WholeBatch
from trainer.tasks.task import require_one_shape
from trainer.utils.seeds import seed_all

# The arguments of a first stage. On CUDA, torch 2.11's FSDP raises IndexError if there are none.
NO_INPUT = (None,)


class Objective(nn.Module):
    """Runs `layers` on the micro-batch in `self.micro`. The last stage returns the loss.

    The batch is not an argument, because engines cast and copy arguments as they see fit.
    """

    micro: MicroBatch

    def __init__(
        self, setup: StrategyInputs, layers: list[nn.Module], stage: int = 0, stages: int = 1
    ) -> None:
        super().__init__()
        self._setup = setup
        self.layers = nn.ModuleList(layers)
        self.stage = stage
        self.last = stage == stages - 1
        self.task = setup.task
        self.device = setup.world.device
        self.dtype = setup.dtype
        # Set by an engine that keeps 16-bit weights.
        self.cast_inputs = False
        # What the summed loss is multiplied by before the backward pass.
        self.weight = torch.ones((), device=self.device)
        # What the last stage does with the model's outputs: computes the "loss" on them, only
        # "collect"s them for the whole batch, or returns them to whoever made the "call".
        self.mode = "loss"
        place = setup.dims.coordinates(setup.world.rank)
        # All TP ranks compute the same loss, so only TP rank 0 reports it. With a custom task
        # the same goes for the CP ranks.
        self._is_cp_rank_0 = not setup.dims.position("cp", setup.world.rank)[0]
        self._reports = (
            self.last and not place["tp"] and (self._is_cp_rank_0 or self.task.is_default)
        )
        self.expert_load = LoadCounter(setup, self.layers)
        self.batch_norms = BatchNorms(setup, self.layers)
        self.whole_batch: Any = None
        if self.task.whole_batch:
            self.whole_batch = WholeBatch(self.task, setup.world, self._reports)
        self._pipelined = stages > 1
        self._head = ChunkedHead.of(setup) if self.last else None
        spec = spec_of(setup.model)
        self._target_rows = None
        if spec.head and self.last and setup.varying_shapes:
            self._target_rows = TargetRows(setup.model.get_submodule(spec.head))
        takers = set(map(setup.model.get_submodule, spec.boundary_takers))
        self._takes_boundaries = [
            (layer.model if isinstance(layer, Stage) else layer) in takers for layer in layers
        ]
        self._takes_mask = spec.has_penalty and not (
            spec.label_names or spec.users_code or self.task.calls_the_model
        )
        # By micro-batch, because a pipeline runs one more than once to learn its shapes.
        self._results: dict[int, dict[str, Any]] = {}
        self._awaits_graph = False

    def expect_a_graph(self, compiled: list[nn.Module]) -> None:
        """Makes the next training pass add a notice if nothing in it runs compiled."""
        # Only what has a backward pass leaves a trace.
        trains = any(p.requires_grad for module in compiled for p in module.parameters())
        self._awaits_graph = trains or not compiled

    def compile_loss(self) -> None:
        """Compiles the loss, if it is the default one."""
        dynamic = self._setup.varying_shapes or None
        self.task.compile(dynamic)
        if self._head:
            self._head.gradient = torch.compile(self._head.gradient, dynamic=dynamic)

    def forward(self, x: Any = None) -> Any:
        """Runs this stage on `x`, the output of the stage before. The first stage ignores `x`."""
        setup = self._setup
        setup.pass_counter.mark()
        if setup.attention.select(self.micro, self.training):
            setup.notices.append(f"the samples differ in shape, so {setup.attention}")
        if self.training:
            setup.step_timer.start()
        with self.batch_norms.counting(None if self.mode == "call" else self.micro):
            result = self._run(x)
        setup.step_timer.stop()
        if self._pipelined and isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(setup.pass_counter.mark)  # Many backward passes may come in a row.
        return result

    def _run(self, x: Any) -> Any:
        if self.mode == "call":
            x = self._run_layers(x)
            return _whole(without_penalty(x)[0]) if self.last else x
        micro = self.micro
        seed_all(micro.seed + self.stage, self.device)
        finish = self._prepare_head(micro)
        x = self._run_layers(_without_room(x, micro) if self.stage else x)
        if self.training:
            self.expert_load.count(micro)
        return finish(*self._outputs(x)) if self.last else _with_room(x, micro)

    def _prepare_head(self, micro: MicroBatch) -> Callable[[Any, Tensor | None], Tensor]:
        """Tells the head what to compute, and returns what makes a loss of the model's outputs."""
        if self._target_rows:
            self._target_rows.expect(micro)
        if self._head and self._head.expect(micro, scoring=not self.training):
            return self._finish_chunked
        return self._finish_whole_batch if self.whole_batch else self._finish_by_task

    def _outputs(self, x: Any) -> tuple[Any, Tensor | None]:
        """The last layer's result as the task expects it, and the model's auxiliary loss."""
        x, penalty = without_penalty(x)
        if self.micro.full_shape:
            x = context.joined(x, self.micro)
        return self._target_rows.finish(x) if self._target_rows else x, penalty

    def _run_layers(self, x: Any) -> Any:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            boundaries = self.micro.boundaries
            for index, layer in enumerate(self.layers):
                first = not index and not self.stage
                if isinstance(layer, Stage):  # Each takes the model's inputs.
                    layer.received, first = x, True
                takes = boundaries and self._takes_boundaries[index]
                options = {"boundaries": boundaries} if takes else {}
                x = self._call_first(layer, options) if first else layer(x, **options)
        if self._awaits_graph and self.training and torch.is_grad_enabled():
            self._awaits_graph = False
            if not compiling.came_from_a_graph(x):
                self._setup.notices.append(compiling.NO_GRAPH)
        return x

    def _call_first(self, layer: nn.Module, options: dict[str, Any]) -> Any:
        inputs = self.micro.inputs
        if self._takes_mask and (mask := _before_padding(inputs, self.micro.targets)) is not None:
            options = options | {"unpadded": mask}
        if options:
            return layer(inputs, **options)
        if self.mode == "call" or not self.task.calls_the_model:
            return call(layer, self._cast(inputs))
        inputs = self.task.model_inputs(inputs, self.micro.targets)
        if not self.cast_inputs:
            return call(layer, inputs)
        # The task gets its inputs unrounded, as some of them may be meant for the loss.
        with layer.register_forward_pre_hook(self._cast_call, prepend=True, with_kwargs=True):
            return call(layer, inputs)

    def _cast_call(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        labels = {"labels": kwargs["labels"]} if "labels" in kwargs else {}
        return self._cast(args), self._cast(kwargs) | labels

    def _cast(self, inputs: Any) -> Any:
        if not self.cast_inputs:
            return inputs
        return tree_map_only(
            Tensor, lambda t: t.to(self.dtype) if t.is_floating_point() else t, inputs
        )

    def _finish_chunked(self, result: Tensor, penalty: Tensor | None) -> Tensor:
        """The chunked head has computed the loss already, and in evaluation the hits too."""
        assert self._head
        self._head.targets = None
        if self.training:
            return self._finish(result, {"loss": result}, penalty)
        loss, correct = result.unbind()
        sums = {"loss": loss, "correct": correct, "count": self.micro.count}
        return self._finish(None, sums, penalty)

    def _finish_by_task(self, outputs: Any, penalty: Tensor | None) -> Tensor:
        micro = self.micro
        outputs, targets = micro.without_padding((outputs, micro.targets))
        if self.training:
            losses = self.task.losses(outputs, targets, micro.count)
            return self._finish(losses.total, losses.reported, penalty)
        sums = self.task.scores(_whole(outputs), targets, micro.count) if micro.samples else {}
        return self._finish(None, sums, penalty)

    def _finish_whole_batch(self, outputs: Any, penalty: Tensor | None) -> Tensor:
        outputs, targets = self.micro.without_padding((outputs, self.micro.targets))
        if self.mode == "collect" or self.whole_batch.in_one_pass:
            self.whole_batch.add(self.micro, outputs, targets)
        if self.mode == "collect":
            return self._finish(None, {}, penalty)
        if self.whole_batch.in_one_pass:
            self.keep_whole_batch(self.whole_batch.differentiate([self.micro]))
        return self._finish(self.whole_batch.surrogate(self.micro, outputs), {}, penalty)

    def _finish(self, total: Tensor | None, sums: dict[str, Any], penalty: Tensor | None) -> Tensor:
        """Keeps the `sums` for `take_sums`, and returns the scalar to differentiate, if any."""
        micro = self.micro
        if isinstance(total, DTensor):  # Only the default task sees sharded logits.
            total = total.full_tensor()
            sums = {"loss": total}
        if penalty is not None:  # The model's auxiliary loss counts once for each target.
            penalty = penalty.float() * micro.count
            sums = sums | {"loss": sums.get("loss", 0) + penalty}
            total = None if total is None else total + penalty
        if "count" in sums and not self._is_cp_rank_0:  # It is that of the whole micro-batch.
            sums = sums | {"count": 0}
        if micro.samples:
            self._results[id(micro)] = {name: _detached(value) for name, value in sums.items()}
        if total is None:
            return torch.zeros((), device=self.device)
        if self.training and torch.is_grad_enabled() and not total.requires_grad:
            # These samples have used no weight that trains, and others may have.
            total = total + torch.zeros_like(total, requires_grad=True)
        # A filler micro-batch counts for nothing, but its backward pass still has to run.
        return weighted(total if micro.samples else total * 0, self.weight)

    def keep_whole_batch(self, sums: dict[str, Any]) -> None:
        """Keeps the `sums` over the whole global batch for `take_sums`."""
        if not self._setup.dims.dp_rank(self._setup.world.rank):  # All have computed the same.
            self._results[id(self.whole_batch)] = sums

    def take_sums(self) -> dict[str, Any]:
        """This rank's part of the task's sums since the last call, by name."""
        results = self._results if self._reports else {}
        self._results = {}
        return add_up(results.values())

    def train(self, mode: bool = True) -> "Objective":
        """Does nothing, although engines call it to switch the mode.

        A submodule that its author left in evaluation mode has to stay there.
        """
        return self


def _before_padding(tokens: Any, targets: Any) -> Tensor | None:
    """Marks all but each row's padding: one token over and over, which no target is or follows."""
    if not (isinstance(tokens, Tensor) and getattr(targets, "shape", None) == tokens.shape):
        return None
    is_target = F.pad(targets[:, :-1] != IGNORE, (1, 0), value=True) | (targets != IGNORE)
    return (is_target | (tokens != tokens[:, -1:])).flip(1).cumsum(1).flip(1) > 0


def _with_room(x: Any, micro: MicroBatch) -> Any:
    """Pads a flat sequence for its transfer, since pipeline stages learn its shape only once."""
    if not micro.padded_length:
        return x
    # Under sequence parallelism, a rank has only its part of the tokens.
    padded = micro.padded_length * x.shape[1] // micro.inputs.shape[1]
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, padded - x.shape[1]))


def _without_room(x: Any, micro: MicroBatch) -> Any:
    if not micro.padded_length:
        return x
    # A copy, as a compiled block would check the strides of a view, and of its base.
    tokens = micro.inputs.shape[1] * x.shape[1] // micro.padded_length
    return x[:, :tokens].clone(memory_format=torch.contiguous_format)


def global_count(batch: Batch, setup: StrategyInputs) -> Tensor:
    """The number of targets in the global batch, or 1 if none, as a scalar on the device."""
    known = batch.global_count
    count = known or sum(micro.count for micro in batch.micro_batches)
    # Unlike torch.tensor, torch.full does not make the host wait for the device.
    total = torch.full((), count, dtype=torch.float64, device=setup.world.device)
    if not known:
        total = setup.world.all_reduce_sum(total) / (setup.world.size // setup.dims.dp)
        total = torch.where(total > 0, total, 1)
    return total.float()


def add_up(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Adds dictionaries of sums entry by entry."""
    totals: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            if name in totals:
                require_one_shape(name, *(getattr(x, "shape", ()) for x in (totals[name], value)))
            totals[name] = totals[name] + value if name in totals else value
    return totals


def _detached(value: Any) -> Any:
    """An evaluation's sums grow large, so they are added in float64."""
    if not isinstance(value, Tensor):
        return value
    return value.detach() if torch.is_grad_enabled() else value.double()


def _whole(outputs: Any) -> Any:
    return outputs.full_tensor() if isinstance(outputs, DTensor) else outputs
