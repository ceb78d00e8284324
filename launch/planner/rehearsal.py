"""Rehearses one rank's step under the real strategy, on fake tensors and a fake process group."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from launch.planner.request import PlanRequest
from launch.planner.tracking import OperatorTracker
from trainer.config.schema import Config
from trainer.data import Data
from trainer.distributed.mesh import Mesh
from trainer.distributed.world import World
from trainer.models import call
from trainer.planning import fakes, memory
from trainer.planning.layouts import Layout
from trainer.planning.sizing import Sizing
from trainer.strategies import ddp
from trainer.strategies.blocks import find_blocks
from trainer.strategies.fsdp import strategy as fsdp
from trainer.training.setup import components
from trainer.training.setup.train_state import build_train_state
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Rehearsal:
    """The peak memory and the collectives that a rehearsal has found."""

    rank: int
    ranks: int
    # How many micro-batch passes were run, and how many a whole step has.
    passes: int
    all_passes: int
    memory_gib: float
    estimated_gib: float
    collectives: list[dict[str, Any]]


class SingleRankWorld(World):
    """A world in which only this rank runs. It assumes that the others would send the same."""

    def broadcast_object(self, value: Any) -> Any:
        """Returns this rank's own value."""
        return value

    def gather_object(self, value: Any) -> list[Any]:
        """Returns this rank's value once for each rank."""
        return [value] * self.size


@dataclass
class _Samples:
    """A dataset of practically endless fake samples, shaped like `example`."""

    example: tuple[Any, Any]

    def __len__(self) -> int:
        return 1 << 30

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """Returns fake inputs and targets for as many samples as there are indices."""
        return fakes.batch(self.example, len(indices))


def rehearse(request: PlanRequest, layout: Layout) -> Rehearsal:
    """Rehearses a step of the rank that is estimated to hold the most memory."""
    if layout.zero or not layout.on_device:
        raise InputError("a rehearsal covers strategy=ddp and fsdp, without offload")
    stage = max(layout.stages, key=partial(memory.peak, layout))
    rank = stage.rank * layout.job.ranks // layout.pp
    job = layout.job
    # Further passes only repeat these, and add buffers of a known size.
    passes = min(layout.passes, 2 * layout.pp)
    train = job.config.train
    batch = min(train.largest_batch, passes * layout.micro_batch * layout.dp)
    precision: Any = "bf16" if job.size == 2 and train.precision == "auto" else train.precision
    train = replace(
        train, global_batch=batch, stages=[], precision=precision, compile=False, float8=False
    )
    short_job = replace(job, config=replace(job.config, train=train))
    short = Layout(short_job, layout.strategy, layout.micro_batch, layout.recompute)
    world = SingleRankWorld(rank, job.ranks, rank % job.per_node, job.per_node, torch.device("cpu"))
    model = request.model
    tracker = OperatorTracker()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=job.ranks)
    try:
        peak = fakes.run(_step, short, world, request, model, tracker)
    finally:
        dist.destroy_process_group()
    estimate = memory.peak(layout, stage)
    peak += estimate - memory.peak(short, stage)
    collectives = [
        {"kind": kind, "ranks": ranks, "calls": calls, "gib": tracker.bytes[kind, ranks] / 2**30}
        for (kind, ranks), calls in sorted(tracker.calls.items())
        if ranks > 1
    ]
    return Rehearsal(
        rank, job.ranks, passes, layout.passes, peak / 2**30, estimate / 2**30, collectives
    )


def _step(
    layout: Layout, world: World, request: PlanRequest, model: nn.Module, tracker: OperatorTracker
) -> int:
    """Runs one fake step, and returns its peak memory in bytes.

    The optimizer's state counts as there from the start, as it is in every later step.
    """
    config: Config = layout.applied()
    config = replace(config, loader=replace(config.loader, workers=0))
    info, sample_inputs, sample_targets = request.sample
    task = components.build_task(config, None, world.device)
    count = max(1, task.count(sample_targets) // 2)
    task.whole_batch = False  # The other ranks' outputs do not exist.
    task._checked = True  # Every fake loss reads as 1, so a sum would be refused as a mean.
    task.count = lambda targets: count  # type: ignore[method-assign]
    data = Data(_Samples((sample_inputs, sample_targets)), None, info, shuffle=False)
    with (
        _without_values(),
        fakes.faking(),
        tracker.watching(),
        _known_boundaries(layout, model, sample_inputs),
    ):
        fake, inputs = fakes.copy(model, sample_inputs, 2, None)
        built = build_train_state(
            config,
            world,
            components.Components(data, fake, task, inputs, fakes.batch(sample_targets, 2)),
            will_load=True,
            skip_preflight=True,
            sizing=Sizing(layout.micro_batch),
        )
        size = config.train.global_batch
        batch = next(built.train_loader.batches(0, size, size))
        optimizer = built.strategy.updater.optimizer  # type: ignore[attr-defined]
        # The peak and the live memory, before and after the optimizer's step.
        marks = []
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda *_: marks.append((tracker.peak, tracker.live)))
        gc.collect()
        tracker.peak = tracker.live
        tracker.calls.clear()
        tracker.bytes.clear()
        built.strategy.step(batch, config.optimizer.lr, True)
    (peak, before), (_, after) = marks
    return max(tracker.peak, peak + after - before)


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    """Patches the parts of the set-up that read tensors' values, which fake tensors lack."""

    def real(function: Any) -> Any:
        def run(*arguments: Any, **options: Any) -> Any:
            with _disable_current_modes():
                return function(*arguments, **options)

        return run

    changes = [
        (fsdp, "require_same_groups", real(fsdp.require_same_groups)),
        (Mesh, "__init__", real(Mesh.__init__)),
        # It would print its whole schedule beside an error.
        (logging.getLogger(pipelining.schedules.__name__), "disabled", True),
        # Everything is in its place, and torch cannot move a fake weight.
        (nn.Module, "to", lambda module, *_: module),
        (DeviceMesh, "__init__", real(DeviceMesh.__init__)),
        # Without messages about buckets, DDP reduces all in one.
        (ddp, "_fix_buckets", lambda engine: engine.register_comm_hook(None, _reduce)),
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def _reduce(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """All-reduces a DDP bucket and returns a completed future, since a fake one is empty."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future[Tensor]()
    done.set_result(bucket.buffer())
    return done


def _block_inputs(layout: Layout, model: nn.Module, inputs: Any) -> list[tuple[Any, torch.dtype]]:
    """Returns the shape and dtype of each block's input, from one fake forward pass."""
    half = torch.float16 if layout.job.config.train.precision == "fp16" else torch.bfloat16
    weights = half if layout.weight_size == 2 else None
    whole, inputs = fakes.copy(model, inputs, layout.micro_batch, weights)
    found = []
    for block in find_blocks(whole):
        block.register_forward_pre_hook(lambda _, x: found.append((x[0].shape, x[0].dtype)))
    with torch.no_grad(), torch.autocast("cpu", half, enabled=layout.job.size == 2):
        call(whole, inputs)
    return found


def _known_boundaries(layout: Layout, model: nn.Module, inputs: Any) -> Any:
    """Returns a patch that gives each pipeline stage its input and output shapes.

    A real stage learns them from its neighbours. Here they come from a pass through the whole
    model.
    """
    shapes = _block_inputs(layout, model, inputs) if layout.pp > 1 else []
    make = pipelining.PipelineStage

    def stage_input(stage: int, stages: int) -> Tensor:
        if stage == 0:
            return torch.zeros(1, dtype=torch.long)
        if stage == stages:
            return torch.zeros((), requires_grad=True)
        size, larger = divmod(len(shapes), stages)
        (samples, *rest), dtype = shapes[stage * size + min(stage, larger)]
        if layout.cp > 1:  # The samples become one sequence, of which a rank has a shard.
            rest[0] = -(-samples * rest[0] // (layout.cp * layout.tp)) * layout.tp
            samples = 1
        if layout.sequence_parallel:
            rest[0] //= layout.tp  # The sequence is split among the tensor-parallel ranks.
        return torch.empty(samples, *rest, dtype=dtype, requires_grad=True)

    def stage(module: nn.Module, index: int, count: int, device: Any, group: Any) -> Any:
        ends = {
            "input_args": stage_input(index, count),
            "output_args": stage_input(index + 1, count),
        }
        return make(module, index, count, device, group=group, **ends)  # type: ignore[arg-type]

    return mock.patch.object(pipelining, "PipelineStage", stage)
