"""Data parallelism on torch's DistributedDataParallel: every rank holds the whole model."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.checkpoint.format import Saved, model_state
from trainer.config import DDPConfig
from trainer.data.loader import Batch, MicroBatch, Slicing
from trainer.models.gpt import GPT
from trainer.models.initial import materialise
from trainer.strategies import Setup, StepResult
from trainer.strategies.blocks import find_blocks, tune_blocks
from trainer.strategies.buffers import BufferKeeper
from trainer.strategies.optimizer import build_optimizer, load_optimizer_state, optimizer_state
from trainer.strategies.passes import Objective, global_count
from trainer.strategies.unused import UnusedParameters
from trainer.strategies.update import Updater, squared_norm, weighted


class DDP:
    def __init__(self, config: DDPConfig, setup: Setup) -> None:
        self.setup, self.model = setup, setup.model
        world = setup.world
        self.slicing = Slicing(world.rank, world.size, setup.micro_batch)
        materialise(self.model, setup.train.seed, world.device)
        tune_blocks(self.model, find_blocks(self.model), setup.train, world.device)
        eager = not (setup.train.compile is True or setup.train.activation_checkpointing)
        on_cpu = world.device.type == "cpu" and setup.dtype == torch.float32
        if isinstance(self.model, GPT) and eager and on_cpu:
            self.model.fuse_for_cpu()
        self.named = dict(self.model.named_parameters())
        optimizer = build_optimizer(setup.optimizer, self.named)
        self.updater = Updater(optimizer, setup.train.clip, setup.loss_scale)
        self.buffers = BufferKeeper(self.model, None)
        self.objective = Objective(setup)
        self.unused = UnusedParameters(self.named.values())
        self.engine = self.replicate() if world.size > 1 else None

    def replicate(self) -> DistributedDataParallel:
        with warnings.catch_warnings():
            # torch 2.11 lacks the argument that replaces broadcast_buffers.
            warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
            engine = DistributedDataParallel(
                _Primable(self.objective),
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
            )
        _fix_buckets(engine)
        return engine

    def step(self, batch: Batch, lr: float) -> StepResult:
        buffers = self.buffers.snapshot()
        count = global_count(batch, self.setup)
        # DDP averages gradients, and we want their sum.
        weight = self.setup.loss_scale.value * self.slicing.ranks / count
        losses = []
        for micro in batch.micro_batches:
            hold_back = self.engine is not None and micro is not batch.micro_batches[-1]
            with self.engine.no_sync() if self.engine and hold_back else contextlib.nullcontext():
                loss = (self.engine or self.objective)(micro) * bool(micro.samples)
                self.unused.watch()
                weighted(loss, weight).backward()
            losses.append(loss.detach())
        self.unused.fill()
        gradients = [p.grad for p in self.named.values() if p.grad is not None]
        norm = self.updater.apply(gradients, squared_norm(gradients, count.device).sqrt(), lr)
        self.buffers.settle(buffers, norm)
        return StepResult(torch.stack(losses).sum() / count, norm)

    def evaluate(self, batch: Batch) -> Tensor:
        return self.objective.evaluate(batch)

    def state(self) -> dict[str, Any]:
        return model_state(self.model) | optimizer_state(self.updater.optimizer, self.named)

    def load(self, saved: Saved) -> None:
        saved.restore_model(self.model)
        load_optimizer_state(self.updater.optimizer, self.named, saved, saved.read)


class _Primable(nn.Module):
    """The objective; called with no batch, a sum that touches each parameter in order."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, micro: MicroBatch | None) -> Tensor:
        if micro is not None:
            return self.objective(micro)
        return torch.stack([p.sum().float() for p in self.parameters() if p.requires_grad]).sum()


def _fix_buckets(engine: DistributedDataParallel) -> None:
    """Spends DDP's first backward pass on nothing.

    DDP reduces that pass in one bucket and later ones in several. From 3 ranks on, the order of
    a sum depends on the bucket, so the first step after a resume would round differently.
    """
    engine(None).backward()
    engine.zero_grad()


build = DDP
