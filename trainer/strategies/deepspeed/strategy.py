"""Builds the DeepSpeed engine for a layout, and steps it."""

import contextlib
from dataclasses import replace
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from torch import Tensor, nn

from trainer.checkpoint.saved import SavedState
from trainer.config.schema.strategy import DeepSpeedConfig
from trainer.data.batching.collate import input_names
from trainer.data.batching.loader import Batch, MicroBatch
from trainer.distributed.shards import TensorShard
from trainer.models import initial
from trainer.models.spec import spec_of
from trainer.optim.checks import require_elementwise, require_same_groups
from trainer.optim.groups import settings_of
from trainer.optim.optimizer import build_optimizer, group_kind, set_lr
from trainer.strategies import StepResult, StrategyInputs, split
from trainer.strategies.base import Strategy
from trainer.strategies.blocks import find_blocks, recompute_and_compile
from trainer.strategies.buffers import BufferSync
from trainer.strategies.compiling import wants_compile
from trainer.strategies.deepspeed import settings, tensor, zero
from trainer.strategies.deepspeed.grid import groups_made_at_once, transfer_within_the_pipeline
from trainer.strategies.deepspeed.idle import IdleWeights
from trainer.strategies.deepspeed.pipeline import Pipeline
from trainer.strategies.passes.objective import Objective
from trainer.strategies.state import StateMapper
from trainer.strategies.unused import may_leave_unused
from trainer.utils.errors import InputError


class DeepSpeed(Strategy):
    """The `Strategy` that runs on a DeepSpeed engine, with ZeRO stage 1, 2 or 3."""

    def __init__(self, config: DeepSpeedConfig, setup: StrategyInputs) -> None:
        super().__init__(setup)
        self.config = config
        self.idle: IdleWeights | None = None
        self._check_supported()
        settings.start()
        with groups_made_at_once(setup.dims), zero.usual_optimizer():
            self._build()

    def _check_supported(self) -> None:
        setup = self.setup
        key = f"strategy=deepspeed strategy.zero={self.config.zero}"
        if not setup.proven:
            require_elementwise(
                setup.optimizer, "strategy=deepspeed", self.trainable_shapes, self.config.zero
            )
        if conditional := setup.weight_use.conditional:
            raise InputError(
                f"only some batches call {min(conditional)}{setup.weight_use.cause}, and ZeRO "
                "needs all to use the same parameters; use strategy=ddp or strategy=fsdp"
            )
        split.require_one_dtype(
            setup.model, key, (torch.float32,), frozen_too=self.config.zero == 3
        )
        # Below stage 3, only a weight that trains has a master beside it.
        written = setup.weight_use.written
        split.require_unwritten(
            written if self.config.zero == 3 else written & self.trainable_shapes.keys(), key
        )

    def _build(self) -> None:
        config = self.config
        setup = self.setup
        model = self.setup.model
        topology = PipeModelDataParallelTopology(config.pp, config.tp, setup.dims.dp)
        grid = PipelineParallelGrid(topology)
        if config.pp > 1:
            transfer_within_the_pipeline(grid, torch.zeros((), device=setup.world.device))

        stages = split.stage_layers(setup, config.pp) if config.pp > 1 else [[model]]
        tied = split.tied_parameters(stages)
        self.objective = Objective(setup, stages[grid.stage_id], grid.stage_id, config.pp)
        self.objectives = [self.objective]
        held = set(self.objective.parameters())
        named = {name: p for name, p in model.named_parameters() if p in held}
        # Kept aside, as the engine would make its masters from weights that it has rounded to bf16.
        initial_values = {name: p.detach() for name, p in named.items() if not p.is_meta}
        shards = {parameter: TensorShard.whole(parameter.shape) for parameter in held}
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        if config.tp > 1:
            shards |= tensor.parallelise(model, grid.get_slice_parallel_group())
        split.free_other_stages(model, [self.objective])
        self._checkpoint_and_compile()

        # fp16 is left to autocast under our own loss scale. A frozen weight has no master, so it
        # may be rounded only if it is never saved.
        bf16 = split.holds_16_bit_weights(setup) and setup.dtype == torch.bfloat16
        frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        bf16 = bf16 and frozen <= spec_of(model).base_names
        self.objective.cast_inputs = bf16
        engine_config = settings.engine_config(
            config, setup, self.batch_split, bf16, parameter_count, grid
        )
        matrices = {name for name, parameter in named.items() if parameter.ndim >= 2}
        self._allocate(named, torch.bfloat16 if bf16 else torch.float32, engine_config)
        if config.pp > 1:
            self.pipeline = Pipeline(self.objective, tied, topology, self._one_of_each_group())
        dummies = self.pipeline.dummy_parameters if self.pipeline else {}
        matrices |= {name for name, dummy in dummies.items() if dummy.ndim == 2}
        optimizer = build_optimizer(setup.optimizer, named | dummies, matrices)
        with setup.world.sync_errors():
            require_same_groups(
                setup.optimizer, "strategy=deepspeed", self.trainable_shapes, optimizer, named
            )
            zero.require_all_taken(optimizer, named)
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        self.engine, self.zero, _, _ = deepspeed.initialize(
            model=self.pipeline.module if self.pipeline else self.objective,
            optimizer=optimizer,
            config=engine_config,
            mpu=grid if config.tp > 1 and not self.pipeline else None,
        )
        if self.pipeline:
            self.pipeline.engine = self.engine
        if config.tp > 1:
            tensor.sum_per_head_gradients(model, held, grid.get_slice_parallel_group())
        if config.zero == 3:
            zero.drop_spare_copy(self.zero)
            owners = (m for m in self.objective.modules() if list(m.parameters(recurse=False)))
            setup.step_timer.pause_in_hooks(owners)
        second_copies = {name for name, p in named.items() if grid.stage_id and p in set(tied)}
        master_weights = []
        for name, parameter in named.items():
            if weight := zero.master_weight_of(self.zero, name, parameter, shards[parameter]):
                master_weights.append(replace(weight, second_copy=name in second_copies))
        self.mapper = StateMapper(
            model, self.objective, self.zero.optimizer, master_weights, shares_masters=True
        )
        if not setup.resuming:
            for name, local_shards in self.mapper.weights().items():
                initial.fill(model, setup.train.seed, name, local_shards, initial_values.get(name))
            zero.push_masters(self.zero)
        self.buffers = BufferSync(self.objective, grid.get_data_parallel_group())
        if may_leave_unused(setup):
            for name, parameter in named.items():
                self.usage.watch(name, parameter)
            self.idle = IdleWeights(self.usage, self.mapper, named.keys() & self.trainable_shapes)

    def _one_of_each_group(self) -> dict[str, int]:
        """A parameter's name for each group of the optimizer, with 2 for a matrix, or else 1."""
        found = {}
        for name, shape in self.trainable_shapes.items():
            kind = group_kind(settings_of(self.setup.optimizer, name), len(shape) >= 2)
            found[kind] = (name, 2 if len(shape) >= 2 else 1)
        return dict(found.values())

    def _checkpoint_and_compile(self) -> None:
        train = self.setup.train
        held = set(self.objective.modules())
        # ZeRO-3's hooks on every layer would break a compiled block into many graphs.
        compiled = (self.config.zero < 3 or train.compile is True) and wants_compile(self.setup)
        blocks = [block for block in find_blocks(self.setup.model) if block in held]
        recompute_and_compile(blocks, self.setup, compiled)
        if compiled:
            self.objective.compile_loss()
            self.objective.expect_a_graph(blocks)

    def _allocate(self, named: dict[str, Any], dtype: torch.dtype, config: dict[str, Any]) -> None:
        """Gives the parameters zeroed memory on the device, and moves the buffers there.

        The values come later, through the masters, so that a rank generates only its own shards.
        """

        def allocate(name: str) -> None:
            parameter = named[name]
            device = self.objective.device
            target_dtype = dtype if parameter.dtype == torch.float32 else parameter.dtype
            zeros = torch.zeros(parameter.shape, dtype=target_dtype, device=device)
            if parameter.is_meta:
                attributes = vars(parameter).copy()
                torch.utils.swap_tensors(parameter, nn.Parameter(zeros, parameter.requires_grad))
                vars(parameter).update(attributes)
            else:
                parameter.data = zeros

        if self.config.zero == 3:
            zero.partition_one_by_one(named, allocate, config)
        else:
            for name in named:
                allocate(name)
        for module in self.objective.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.objective.device))

    def _step(self, batch: Batch, count: Tensor, lr: float, logged: bool) -> StepResult:
        """Takes one optimizer step. The engine clips, and skips a gradient that is not finite."""
        self._expect(len(batch.micro_batches))
        buffers = self.buffers.snapshot()
        scale = self.setup.loss_scale
        # The engine averages over ranks and micro-batches, and we want the sum.
        self.objective.weight = self.batch_split.ranks * len(batch.micro_batches) / count
        if scale.dynamic:
            self.zero.loss_scaler.cur_scale = scale.value.item()
        set_lr(self.zero.optimizer, lr)
        if self.pipeline:
            self.pipeline.run(batch, training=True)
        else:
            for micro in batch.micro_batches:
                self.objective.micro = micro
                self._require_same_inputs(micro)
                self.usage.begin_pass()
                self.engine.backward(self.engine())
                if self.idle:
                    self.idle.require_unchanged()
                self.engine.step()
        if self.idle:
            self.idle.after_step(self.setup.world)
        norm = torch.nan if self.zero.overflow else self.engine.get_global_grad_norm()
        norm = torch.as_tensor(norm, dtype=torch.float32, device=count.device)
        scale.update(~norm.isfinite())
        return self._finish_step(buffers, norm, count, logged)

    def _require_same_inputs(self, micro: MicroBatch) -> None:
        """Comes before the pass, in which ranks with and without images would mix up gradients."""
        usual = self.setup.weight_use.input_names
        if usual is not None and (odd := usual ^ input_names(micro.inputs)):
            raise InputError(
                f"only some batches have {min(odd)}, and ZeRO needs all to use the same "
                "parameters; use strategy=ddp or strategy=fsdp"
            )

    def _expect(self, passes: int) -> None:
        """Tells the engine after how many micro-batches to step, which `train.stages` changes."""
        if passes != self.engine.gradient_accumulation_steps():
            split = self.batch_split
            self.engine.set_train_batch_size(passes * split.micro_batch * split.ranks)
            self.engine.micro_steps = 0

    def _forward_stage(self, objective: Objective, x: Any) -> Any:
        return objective(x) if self.pipeline else self.engine()

    def load(self, saved: SavedState) -> None:
        """Also refuses counts of steps that ZeRO cannot keep, if it is known what will train."""
        super().load(saved)
        if not self.idle:
            self.mapper.set_idle(set())

    def _switch_mode(self, training: bool) -> None:
        with self.idle.switching_modes() if self.idle else contextlib.nullcontext():
            super()._switch_mode(training)

    def weights_changed(self) -> None:
        """Copies the fp32 masters into the weights that the model computes with."""
        zero.push_masters(self.zero)
