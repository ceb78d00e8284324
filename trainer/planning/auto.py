"""Resolves `strategy=auto` to the layout that the planner ranks best for the running ranks."""

import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trainer.config.schema import Config
from trainer.config.schema.hardware import HardwareConfig
from trainer.config.schema.strategy import AutoConfig
from trainer.distributed import devices
from trainer.distributed.world import World
from trainer.planning import jobs, machines, ranking
from trainer.planning.fakes import NeedsValues
from trainer.planning.layouts import Job, Layout
from trainer.strategies.compiling import missing_for_compile

# After a layout has run out of memory, the next has to need at most this share of its estimate.
_LEANER = 0.9


@dataclass(frozen=True)
class Choice:
    """What the planner has chosen. It is empty if the user has named a strategy."""

    overrides: list[str] = field(default_factory=list)
    # The GiB that the choice had to stay within, and the limit for a leaner one, if there is one.
    limit_gib: float | None = None
    leaner_gib: float | None = None


def resolve(
    config: Config, world: World, model: nn.Module, example: Any, limit_gib: float | None = None
) -> tuple[Config, Choice]:
    """Returns the config with `strategy=auto` resolved, to a layout within `limit_gib`.

    All ranks call it together. Nothing is timed, so the same ranks always make the same choice.
    """
    if not isinstance(config.strategy, AutoConfig):
        return config, Choice()
    memory = min(world.all_gather_object(devices.total_memory(world)))
    chosen = None
    planned = config
    if world.device.type == "cuda" and config.train.compile and missing_for_compile(world):
        planned = replace(config, train=replace(config.train, compile=False))
    with world.sync_errors():
        if world.rank == 0:
            chosen = _choose(_job(planned, world, model, example, memory), limit_gib)
    strategy, train, choice = world.broadcast_object(chosen or ())
    train = replace(train, compile=config.train.compile, precision=config.train.precision)
    return replace(config, strategy=strategy, train=train), choice


def local_machine(cluster: HardwareConfig, device: torch.device, memory: int) -> machines.Machine:
    """Describes the `device` that this process runs on, which has `memory` bytes.

    `cluster` adds its figures only if it describes that kind of device.
    """
    name = devices.describe(device)
    if cluster.gpu and not machines.is_of_kind(name, cluster.gpu):
        cluster = HardwareConfig()
    tflops = devices.data_sheet_tflops(device) or cluster.tflops
    memory_gib = min(memory / 2**30, cluster.memory_gib or float("inf"))
    return machines.describe(replace(cluster, gpu=name, memory_gib=memory_gib, tflops=tflops))


def _job(config: Config, world: World, model: nn.Module, example: Any, memory: int) -> Job:
    machine = local_machine(config.cluster, world.device, memory)
    profile = jobs.model_profiler(config.model, model, example)
    splits = jobs.model_splits(model, example)
    if devices.compute_dtype(config.train, world.device) == torch.float16:
        config = replace(config, train=replace(config.train, precision="fp16"))
    return jobs.job(config, machine, world.size, world.local_size, profile, splits)


def _choose(job: Job, limit_gib: float | None) -> tuple:
    """Returns the best layout's strategy, `train` section and `Choice`."""
    try:
        # Fewer ranks than the limit was found on may have no layout within it.
        layouts = _runnable(job, limit_gib) or _runnable(job, None)
    except NeedsValues as error:
        raise NeedsValues(f"{error}; name a strategy, such as strategy=ddp") from None
    if not layouts:
        raise ranking.nothing_fits(job, ranking.ranks_needed(job, job.per_node))
    best = layouts[0]
    smallest = Layout(job, best.strategy, job.fixed.get("train.micro_batch", 1), best.recompute)
    leaner = _LEANER * ranking.peak_gib(smallest)
    leanest = ranking.leanest(job)
    exists = leanest and ranking.peak_gib(leanest) <= leaner
    choice = Choice(best.overrides(), limit_gib, leaner if exists else None)
    return best.strategy, best.applied().train, choice


def _runnable(job: Job, limit_gib: float | None) -> list[Layout]:
    layouts = ranking.ranked(job, limit_gib)
    has_deepspeed = importlib.util.find_spec("deepspeed")
    return [layout for layout in layouts if has_deepspeed or not layout.zero] or layouts
