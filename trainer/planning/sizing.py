"""Asks the planner's model of memory whether a run fits, and how large a micro-batch may be."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from trainer.config.schema import Config
from trainer.config.schema.model import DecoderConfig, ModelConfig
from trainer.distributed import devices, host_memory
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.planning import memory, quick_profile
from trainer.planning.auto import local_machine
from trainer.planning.layouts import Job, Layout
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Sizing:
    """What training takes from the planner."""

    micro_batch: int
    # For the forward and the backward pass. None if the model cannot be traced.
    flops_per_sample: float | None = None


def size_run(
    config: Config,
    world: World,
    model: nn.Module,
    example: Any,
    filled: float = 1,
    attended: float | None = None,
) -> Sizing:
    """Sizes the run on rank 0, or refuses weights that cannot fit. All ranks call it together.

    Total memory decides, not free memory, so that a restart splits its batches the same way.
    `filled` is the share of a padded sample that is computed, on average. `attended` is the share
    that a token's document takes, if documents are kept apart.
    """
    local = (devices.total_memory(world), host_memory.total() // world.local_size)
    gathered = world.all_gather_object(local)
    device_bytes = min(device for device, _ in gathered)
    host_bytes = min(host for _, host in gathered)
    sizing = Sizing(0)  # Only rank 0's counts.
    with world.sync_errors():
        if world.rank == 0:
            job = _job(config, world, model, example, device_bytes)
            _require_room_for_weights(job, device_bytes, host_bytes)
            micro_batch = config.train.micro_batch or _default_micro_batch(job, device_bytes)
            sizing = Sizing(micro_batch, job.base_profile.flops_of(filled, attended) or None)
    return world.broadcast_object(sizing)


def _job(config: Config, world: World, model: nn.Module, example: Any, device_bytes: int) -> Job:
    size = devices.compute_dtype(config.train, world.device).itemsize
    return Job(
        config,
        local_machine(config.cluster, world.device, device_bytes),
        world.size,
        world.local_size,
        quick_profile.profiler(config.model, model, example, size),
        moments=2,  # As Adam. Trying a user's optimizer would slow each restart.
        elementwise=True,
        fixed={},
    )


def _require_room_for_weights(job: Job, device_bytes: int, host_bytes: int) -> None:
    strategy: Any = job.config.strategy
    room = device_bytes
    if getattr(strategy, "offload", False):
        strategy = replace(strategy, offload=False)
        room = host_bytes
    needed = Layout(job, strategy, 1, False).largest(memory.weights)
    if needed > room:
        raise InputError(
            f"{_error_subject(job.config.model)} {job.base_profile.parameters:,.0f} parameters, "
            f"which take {needed / 2**30:,.0f} GiB of each rank's {room / 2**30:,.0f}; shrink it, "
            "or see what pitstop plan needs for it"
        )


def _error_subject(model: ModelConfig) -> str:
    if isinstance(model, DecoderConfig):
        return f"model.width={model.width} and model.layers={model.layers} give"
    return "the model has"


def _default_micro_batch(job: Job, device_bytes: int) -> int:
    """Returns the largest micro-batch that takes at most half of what the state leaves free."""
    train = job.config.train
    dims = ParallelDims.of(job.config.strategy, job.ranks)
    # With four micro-batches a stage, a pipeline idles for less than a fifth of the time.
    min_passes = 4 * dims.pp if dims.pp > 1 else 1
    largest = math.ceil(train.largest_batch / (dims.dp * min_passes))
    if not job.base_profile.flops:
        return largest

    def too_large(micro_batch: int) -> bool:
        recompute = train.activation_checkpointing or False
        layout = Layout(job, job.config.strategy, micro_batch, recompute)
        return any(
            2 * memory.peak(layout, stage) - memory.state(layout, stage) > device_bytes
            for stage in layout.stages
        )

    return max(1, bisect.bisect_left(range(1, largest + 1), True, key=too_large))
