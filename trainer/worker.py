"""One rank's life, from a checked config to the last checkpoint."""

import contextlib
import gc
import itertools
import os
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trainer import hardware, loop, parts
from trainer.checkpoint.format import Saved
from trainer.checkpoint.resume import check_config
from trainer.checkpoint.store import CheckpointStore
from trainer.config import Config, RunConfig
from trainer.errors import InputError
from trainer.parts import Given, Parts
from trainer.run import environment
from trainer.run.directory import RunDir, new_name, require_writable
from trainer.session import Session
from trainer.telemetry import trackers
from trainer.telemetry.console import open_console
from trainer.telemetry.logs import logging_to
from trainer.telemetry.reporter import LeadReporter, Reporter
from trainer.world import World, join

_RUNS_IN_THIS_PROCESS = itertools.count()


@dataclass(frozen=True)
class Result:
    """How a call of `train` ended."""

    run_dir: Path
    step: int
    # The last training row and evaluation row, merged. Empty if there was nothing to train.
    metrics: dict[str, Any] = field(default_factory=dict)


def run(config: Config, given: Given | None = None) -> Result:
    world = join(config.train.device)
    run_dir = RunDir(config.run.dir or _default_run_dir(world))
    config = replace(config, run=RunConfig(str(run_dir.path)))
    store = CheckpointStore(run_dir.checkpoints(config.checkpoint.dir))
    last_step = config.train.stop_at or config.train.steps

    # Nothing is written until every check has passed on every rank.
    saved = _checkpoint_to_resume(config, run_dir, store, world)
    tracker_names = trackers.chosen(config.log, config.wandb)
    built = parts.build(config, world, given or Given(), saved)
    if built.progress.step >= last_step:
        if world.rank == 0:
            print(f"{run_dir.path} is already at step {built.progress.step}; nothing to train")
        return Result(run_dir.path, built.progress.step)

    workers = world.gather({"rank": world.rank, "pid": os.getpid(), "host": socket.gethostname()})
    attempt = world.broadcast(
        run_dir.begin_attempt(config, _environment(world, workers)) if world.rank == 0 else 0
    )
    reporter = Reporter()
    if world.rank == 0:
        console = open_console(last_step, config.train.global_batch)
        followers = trackers.Trackers(tracker_names, run_dir, attempt)
        reporter = LeadReporter(run_dir, console, followers, config.log.tracker_timeout)
    with logging_to(run_dir.log(f"rank{world.rank}", attempt)), contextlib.closing(reporter):
        _announce(built, reporter, workers)
        # Otherwise each full collection walks all of torch's modules, in mid-step.
        gc.freeze()
        try:
            loop.train(built, Session(built, store, reporter, attempt), last_step)
        finally:
            gc.unfreeze()
        reporter.event("finish", step=last_step, complete=last_step == config.train.steps)
        reporter.say(f"saved step {last_step} in {store.folder(last_step)}")
        world.barrier()
    return Result(run_dir.path, last_step, reporter.latest)


def _checkpoint_to_resume(
    config: Config, run_dir: RunDir, store: CheckpointStore, world: World
) -> Saved | None:
    steps = world.broadcast(store.steps() if world.rank == 0 else [])
    with world.together():
        run_dir.check_usable()
        require_writable("checkpoint.dir", store.path)
        saved = Saved(store.folder(steps[-1])) if steps else None
        if saved:
            check_config(saved.manifest, config)
    return saved


def _default_run_dir(world: World) -> str:
    if world.size > world.local_size:
        raise InputError("run.dir is not set; several nodes need a folder that all of them see")
    name = new_name()
    # torchrun's log folder is new for each launch, and outlives the restarts of its workers.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if world.rank == 0 and error_file and len(Path(error_file).parents) > 3:
        note = Path(error_file).parents[2] / f"pitstop_run_{next(_RUNS_IN_THIS_PROCESS)}"
        if not note.exists():
            note.write_text(name)
        name = note.read_text()
    return world.broadcast(name)


def _environment(world: World, workers: list[dict[str, Any]]) -> dict[str, Any]:
    return environment.describe(
        {
            "device": hardware.describe(world.device),
            "cuda": torch.version.cuda if world.device.type == "cuda" else None,
            "memory_per_rank_gib": round(hardware.total_memory(world) / 2**30, 1),
            "threads_per_rank": torch.get_num_threads(),
            "world_size": world.size,
            "hosts": sorted({worker["host"] for worker in workers}),
        }
    )


def _announce(built: Parts, reporter: Reporter, workers: list[dict[str, Any]]) -> None:
    config, world = built.config, built.world
    for worker in workers:
        reporter.event("worker_start", **worker)
    reporter.say(f"run directory: {config.run.dir}")
    reporter.say(
        f"{built.parameters:,} parameters, {config.strategy.name} on {world.size} x "
        f"{hardware.describe(world.device)}, {str(built.dtype).removeprefix('torch.')}, "
        f"batch {config.train.global_batch}, micro-batch {built.strategy.slicing.micro_batch}"
    )
    if built.progress.step:
        reporter.event("resume", step=built.progress.step)
        reporter.say(f"resuming from step {built.progress.step}")
    if config.schedule.warmup > config.train.steps:
        reporter.say("schedule.warmup is past train.steps, so the rate never reaches optimizer.lr")
    if config.eval.every and built.val_loader is None:
        reporter.say("the data has no validation split, so nothing will be evaluated")
