"""The FSDP strategy: it splits the model as the config says, and steps it."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor.parallel import loss_parallel

from trainer.checkpoint.saved import SavedState
from trainer.config.schema.strategy import FSDPConfig
from trainer.data.batching.loader import Batch
from trainer.distributed.mesh import Mesh
from trainer.models import initial
from trainer.models.spec import experts_of, spec_of
from trainer.optim.checks import require_elementwise, require_same_groups
from trainer.optim.optimizer import build_optimizer
from trainer.optim.update import Updater
from trainer.strategies import StepResult, StrategyInputs, split
from trainer.strategies.base import Strategy
from trainer.strategies.blocks import find_blocks, recompute_and_compile
from trainer.strategies.buffers import BufferSync
from trainer.strategies.compiling import wants_compile
from trainer.strategies.context import ContextSplit
from trainer.strategies.fsdp import experts, tensor
from trainer.strategies.fsdp.parameters import LocalParameters, local_tensor
from trainer.strategies.fsdp.pipeline import Pipeline
from trainer.strategies.fsdp.units import Units, watch_gathered
from trainer.strategies.muon_exchange import share_muon
from trainer.strategies.passes.objective import NO_INPUT, Objective
from trainer.strategies.state import StateMapper
from trainer.strategies.unused import may_leave_unused
from trainer.utils.errors import InputError


class FSDP(Strategy):
    """The `Strategy` that shards with FSDP2, on top of any tensor and pipeline parallelism."""

    def __init__(self, config: FSDPConfig, setup: StrategyInputs) -> None:
        super().__init__(setup)
        self.config = config
        model = setup.model
        world = setup.world
        shapes = self.trainable_shapes
        if not setup.proven:
            require_elementwise(setup.optimizer, "strategy=fsdp", shapes)
        split.require_one_dtype(model, "strategy=fsdp", (torch.float32, torch.float64))
        if world.size > 1 or split.holds_16_bit_weights(setup):
            split.require_unwritten(setup.weight_use.written, "strategy=fsdp")
        if spec_of(model).quantised and torch.__version__ < "2.14":
            raise InputError("model.quantize under FSDP needs torch 2.14; or use strategy=ddp")
        split.hold_base_in_16_bits(setup)
        mesh = Mesh(setup.dims, world.device.type)
        self.mesh = mesh
        if config.cp > 1:
            self.batch_split = replace(
                self.batch_split, cut=ContextSplit(setup, mesh.context_group)
            )
        # Wrapping would move each whole weight to the GPU, so the shards are filled in afterwards.
        values = initial.take_values(model) if self._wraps else {}
        if config.ep > 1:
            experts.parallelise(model, mesh.expert_group)
        # Wrapping replaces the parameters, so they are tracked by name; a tied one by its first.
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        names = {n: first_names[p] for n, p in model.named_parameters(remove_duplicate=False)}
        meta_names = {name for name, parameter in model.named_parameters() if parameter.is_meta}
        blocks = find_blocks(model)
        stacks = nn.ModuleList(experts_of(model))
        expert_parallel_params = (
            {first_names[p] for p in stacks.parameters()} if config.ep > 1 else set()
        )

        plan = tensor.plan_for(setup) if config.tp > 1 else None
        sequence_parallel = bool(plan and plan.sequence_parallel)
        partial = {first_names[p] for p in tensor.partial_gradients(model, plan)} if plan else set()
        stages = [[model]]
        if config.pp > 1 or sequence_parallel:
            stages = split.stage_layers(setup, config.stages)
        tied = {first_names[parameter] for parameter in split.tied_parameters(stages)}
        self.loss_parallel = bool(plan and plan.head) and setup.task.is_default
        if plan:
            tensor.parallelise(model, plan, mesh.tp, self.loss_parallel)
        self.objectives = []
        for stage in range(setup.dims.coordinates(world.rank)["pp"], len(stages), config.pp):
            if sequence_parallel:
                tensor.split_sequences(stages[stage], blocks, mesh.tp)
            self.objectives.append(Objective(setup, stages[stage], stage, len(stages)))
        held = nn.ModuleList(self.objectives)
        split.free_other_stages(model, self.objectives)
        modules = set(held.modules())
        self._input_hook = None
        if setup.weight_use.input_names is not None and world.size > 1:
            # All ranks gather the decoder's blocks for a backward pass, also those without images.
            decoder: Any = model.get_submodule(spec_of(model).decoder or "")
            self._input_hook = decoder.get_input_embeddings().register_forward_hook(_with_gradient)
        self.units = Units(config, setup, mesh)
        self._shard([block for block in blocks if block in modules], bool(meta_names))

        parameters = set(held.parameters())
        all_named = model.named_parameters(remove_duplicate=False)
        named = {names[name]: p for name, p in all_named if p in parameters}
        data_group = mesh.data_group()
        self.shards = LocalParameters(
            named, mesh, data_group, world, partial, tied, expert_parallel_params
        )
        self._watches_usage = may_leave_unused(setup)
        if self._watches_usage:
            watch_gathered(self.objectives, named, self.usage)
        optimizer = build_optimizer(setup.optimizer, self.shards.named)
        with world.sync_errors():
            require_same_groups(
                setup.optimizer, "strategy=fsdp", shapes, optimizer, self.shards.named
            )
        groups = (mesh.replica_group, mesh.stage_group)
        share_muon(optimizer, self.shards.named, self.shards.shardings, setup, *groups)
        self.updater = Updater(
            optimizer, self.shards.named.values(), setup.train.clip, setup.loss_scale
        )
        self.mapper = StateMapper(model, held, optimizer, self.shards.master_weights)
        for name, shards in self.mapper.weights().items():
            if name in values or (name in meta_names and not setup.resuming):
                initial.fill(model, setup.train.seed, name, shards, values.pop(name, None))
        self.buffers = BufferSync(held, data_group)
        if passes := self.batch_split.passes:
            self.pipeline = Pipeline(config.schedule, self.objectives, mesh.pp, passes)

    @property
    def _wraps(self) -> bool:
        """False for a pipeline with nothing to shard or cast, where FSDP would only copy."""
        only_pipeline = 1 < self.config.pp == self.setup.world.size
        return not only_pipeline or self.config.offload or split.holds_16_bit_weights(self.setup)

    def _shard(self, blocks: list[nn.Module], allocate: bool) -> None:
        """Checkpoints, compiles and shards this rank's stages.

        `allocate` gives meta weights memory.
        """
        setup = self.setup
        device = self.setup.world.device
        compiled = wants_compile(setup)
        if compiled and self.config.pp > 1 and self.config.schedule == "zero_bubble":
            compiled = False
            setup.notices.append(
                "strategy.schedule=zero_bubble runs uncompiled, since it splits each backward pass"
            )
        recompute_and_compile(blocks, setup, compiled)
        if self.config.async_tp and compiled and device.type == "cuda":
            tensor.overlap_with_matmuls(self.mesh.tp)
        elif self.config.async_tp:
            setup.notices.append("strategy.async_tp has no effect outside a compiled run on GPUs")
        options: dict[str, Any] = {"mesh": self.mesh.data}
        if cast := split.holds_16_bit_weights(setup):
            options["mp_policy"] = MixedPrecisionPolicy(setup.dtype, reduce_dtype=torch.float32)
        if self.config.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        for objective in self.objectives:
            objective.cast_inputs = cast
            if compiled:
                objective.expect_a_graph(blocks)
            if compiled and not self.loss_parallel:
                objective.compile_loss()
        if not self._wraps:
            initial.allocate(nn.ModuleList(self.objectives), device)
            return
        weights_on = torch.device("cpu") if self.config.offload else device
        # FSDP cannot shard a scalar, so each rank keeps it whole.
        if scalars := {p for one in self.objectives for p in one.parameters() if not p.ndim}:
            initial.allocate(nn.ParameterList(scalars), weights_on)
            options["ignored_params"] = scalars
        self.units.wrap(self.objectives, blocks, options)
        if allocate:
            for objective in self.objectives:
                _allocate(objective, weights_on, device)

    def _step(self, batch: Batch, count: Tensor, lr: float, logged: bool) -> StepResult:
        """Takes one optimizer step, on this rank's shards."""
        buffers = self.buffers.snapshot()
        # FSDP averages gradients, and we want their sum.
        ranks = self.batch_split.ranks * self.config.cp
        self.objectives[-1].weight = self.setup.loss_scale.value * ranks / count
        with loss_parallel() if self.loss_parallel else contextlib.nullcontext():
            self._run_passes(batch)
        if self.units.agreement:
            self.units.agreement.count_step()
        self.shards.rebind()
        self.shards.take_gradients()
        gradients, norm = self.shards.used_gradients(self.usage if self._watches_usage else None)
        return self._finish_step(buffers, self.updater.apply(gradients, norm, lr), count, logged)

    def load(self, saved: SavedState) -> None:
        """Replaces the weights and the optimizer state with those of `saved`."""
        super().load(saved)
        self.updater.state_replaced()

    def close(self) -> None:
        """Also removes the hook on the decoder's embedding."""
        super().close()
        if self._input_hook:
            self._input_hook.remove()

    def _after_forward(self) -> None:
        # Only a backward pass would free the weights that the forward pass has gathered.
        for objective in self.objectives:
            for module in objective.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        self.shards.rebind()

    def _run_passes(self, batch: Batch) -> None:
        if self.pipeline:
            self.pipeline.run(batch, training=True)
            return
        (objective,) = self.objectives
        for micro in batch.micro_batches:
            objective.micro = micro
            last = micro is batch.micro_batches[-1]
            if self.config.replicas > 1:
                objective.set_requires_all_reduce(last)
            for unit in self.units.kept_between_passes:
                unit.set_reshard_after_backward(last, recurse=False)
            objective(*NO_INPUT).backward()


def _with_gradient(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output if output.requires_grad else output + output.new_zeros((), requires_grad=True)


def _allocate(module: nn.Module, weights_on: torch.device, buffers_on: torch.device) -> None:
    """Like `to_empty`, but buffers and parameters that are not meta tensors keep their values."""
    buffers = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
    named: dict[str, Any] = dict(module.named_parameters())
    given = {name: local_tensor(p).detach() for name, p in named.items() if not p.is_meta}
    module.to_empty(device=weights_on)
    for owner, name, buffer in buffers:
        setattr(owner, name, buffer.to(buffers_on))
    named = dict(module.named_parameters())
    for name, values in given.items():
        local_tensor(named[name]).detach().copy_(values)
