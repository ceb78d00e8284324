"""Data parallelism on torch's DistributedDataParallel: every rank holds the whole model."""

import contextlib
import threading
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.checkpoint.format import MODEL
from trainer.checkpoint.saved import SavedState
from trainer.config.schema.strategy import DDPConfig
from trainer.data.batching.loader import Batch
from trainer.distributed import devices
from trainer.distributed.shards import Sharding
from trainer.models import initial
from trainer.models.spec import spec_of
from trainer.optim.optimizer import build_optimizer
from trainer.optim.update import Updater, squared_norm
from trainer.strategies import Replica, StepResult, StrategyInputs
from trainer.strategies.base import Strategy
from trainer.strategies.blocks import compile_module, find_blocks, recompute_and_compile
from trainer.strategies.buffers import BufferSync, BufferValues
from trainer.strategies.compiling import wants_compile
from trainer.strategies.muon_exchange import share_muon
from trainer.strategies.passes.objective import Objective
from trainer.strategies.split import hold_base_in_16_bits
from trainer.strategies.state import StateMapper
from trainer.strategies.unused import may_leave_unused


class _FinishedStep(NamedTuple):
    """The stream position after a step, its result, and the buffers as it left them."""

    samples: int
    result: StepResult
    buffers: BufferValues


class DDP(Strategy):
    """The `Strategy` in which every rank holds the whole model and its optimizer state."""

    def __init__(self, config: DDPConfig, setup: StrategyInputs) -> None:
        super().__init__(setup)
        self.model = setup.model
        world = setup.world
        hold_base_in_16_bits(setup)
        if setup.resuming:
            initial.allocate(self.model, world.device)
        else:
            initial.materialise(self.model, setup.train.seed, world.device)
        self.objective = Objective(setup, [self.model])
        self.objectives = [self.objective]
        self._checkpoint_and_compile()
        self.named = dict(self.model.named_parameters())
        optimizer = build_optimizer(setup.optimizer, self.named)
        whole = {name: Sharding(tuple(parameter.shape)) for name, parameter in self.named.items()}
        share_muon(optimizer, self.named, whole, setup, dist.group.WORLD)
        self.updater = Updater(optimizer, self.named.values(), setup.train.clip, setup.loss_scale)
        self.mapper = StateMapper.of_whole(self.model, optimizer)
        self.buffers = BufferSync(self.model, None)
        for name, parameter in self.named.items():
            self.usage.watch(name, parameter)
        # Its gradient carries the ranks' usage in DDP's last bucket.
        self._flags = None
        if world.size > 1 and may_leave_unused(setup):
            self._flags = nn.Parameter(torch.zeros(len(self.trainable_shapes), device=world.device))
        self.engine = self.replicate() if world.size > 1 else None
        # Ranks with different hardware or thread counts would round the norm differently, and
        # clipping would then drive their replicas apart.
        hardware = world.all_gather_object(
            (devices.arithmetic(world.device), torch.get_num_threads())
        )
        self._mixed_hardware = len(set(hardware)) > 1
        # Held while weights change, which involves no other rank except under Muon.
        self._update_lock = threading.Lock()
        # None before the first step, after a load, and while the weights are partly updated.
        self._last_step: _FinishedStep | None = None

    def _checkpoint_and_compile(self) -> None:
        compiled = wants_compile(self.setup)
        blocks = find_blocks(self.model)
        repeated = len(blocks) > 1 and len({type(block) for block in blocks}) == 1
        # The experts' kernel compiles only in bf16, and a graph of the whole model would hold it.
        skips_experts = spec_of(self.model).experts and self.setup.dtype != torch.bfloat16
        repeated = repeated or bool(skips_experts or self.objective.expert_load.routers)
        recompute_and_compile(blocks, self.setup, compiled and repeated)
        if compiled:
            self.objective.compile_loss()
            self.objective.expect_a_graph(blocks if repeated else [self.model])
            if not repeated:
                compile_module(self.model, self.setup.varying_shapes)

    def replicate(self) -> DistributedDataParallel:
        """Wraps the objective in `DistributedDataParallel`, with its gradient buckets fixed."""
        with warnings.catch_warnings():
            # torch 2.11 lacks the argument that replaces broadcast_buffers.
            warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
            engine = DistributedDataParallel(
                _Primable(self.objective, self._flags),
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                init_sync=not self.setup.resuming,  # Each rank will read the same weights.
            )
        _fix_buckets(engine)
        return engine

    def _step(self, batch: Batch, count: Tensor, lr: float, logged: bool) -> StepResult:
        """Takes one optimizer step. Gradients are all-reduced only in the last micro-batch."""
        buffers = self._last_step.buffers if self._last_step else self.buffers.snapshot()
        # DDP averages gradients, and we want their sum.
        self.objective.weight = self.setup.loss_scale.value * self.batch_split.ranks / count
        for micro in batch.micro_batches:
            self.objective.micro = micro
            last = micro is batch.micro_batches[-1]
            with self.engine.no_sync() if self.engine and not last else contextlib.nullcontext():
                self.usage.begin_pass()
                forward = self.engine or self.objective
                self.setup.step_timer.through_backward(forward()).backward()
        self._finish_backward()
        gradients = [p.grad for p in self.named.values() if p.grad is not None]
        scaled_norm = squared_norm(gradients, count.device).sqrt()
        # These collectives come first, so that a peer's death leaves this rank's state intact.
        if self._mixed_hardware:
            dist.broadcast(scaled_norm, 0)
        result = self._finish_step(buffers, scaled_norm, count, logged)
        with self._update_lock:
            self._last_step = None
            result = result._replace(grad_norm=self.updater.apply(gradients, scaled_norm, lr))
            self._last_step = _FinishedStep(batch.stop, result, self.buffers.snapshot())
        return result

    def _finish_backward(self) -> None:
        """Completes the reduction, and leaves the parameters that no rank has used no gradient.

        DDP waits for every parameter. Its own `find_unused_parameters` walks the graph, and adds
        a collective.
        """
        usage = self.usage
        missed = self.trainable_shapes.keys() - usage.in_step
        if self.engine:
            late = [self.named[name] for name in self.trainable_shapes if name not in usage.in_pass]
            gradients = {parameter: torch.zeros_like(parameter) for parameter in late}
            if self._flags is not None:
                gradients[self._flags] = usage.flags()
            if gradients:
                torch.autograd.backward(list(gradients), list(gradients.values()))
        if self._flags is not None:
            summed, self._flags.grad = self._flags.grad, None
            for name in usage.unused(missed, summed):
                self.named[name].grad = None

    def load(self, saved: SavedState) -> None:
        """Replaces the weights and the optimizer state with those of `saved`."""
        with self._update_lock:
            self._last_step = None
        super().load(saved)
        self.updater.state_replaced()

    def replica(self) -> Replica | None:
        """The state after the last finished step, or None if it may not be intact.

        It is always None on a GPU: under NCCL, kernels may have run on the remains of a failed
        collective. It keeps the update lock, so no later step can change the returned tensors.
        """
        if self.setup.world.device.type != "cpu" or not self._update_lock.acquire(timeout=10):
            return None
        # A forward pass may have changed extra state, and there is no copy of that.
        if not self._last_step or any(
            key.endswith("_extra_state") for key in self.model.state_dict()
        ):
            return None
        samples, result, buffers = self._last_step
        before = {MODEL + name: value for name, value in self.buffers.named(buffers).items()}
        return Replica(self.state() | before, samples, result)


class _Primable(nn.Module):
    """Wraps the objective, so that `_fix_buckets` can run a backward pass without data."""

    def __init__(self, objective: Objective, flags: nn.Parameter | None) -> None:
        super().__init__()
        self.flags = flags
        self.objective = objective

    def forward(self, priming: bool = False) -> Tensor:
        """Runs the objective; when `priming`, sums each parameter in order instead."""
        if not priming:
            return self.objective()
        return torch.stack(
            [p.sum().real.float() for p in self.parameters() if p.requires_grad]
        ).sum()


def _fix_buckets(engine: DistributedDataParallel) -> None:
    """Runs a dummy backward pass, so that every real step uses the same gradient buckets.

    DDP reduces its first pass in one bucket and later ones in several. From 3 ranks on, the order
    of a sum depends on the bucket, so the first step after a resume would round differently.
    """
    engine(priming=True).backward()
    engine.zero_grad()


build = DDP
