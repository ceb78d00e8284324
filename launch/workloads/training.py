"""Supervises one training run, a sweep of them, or a user's command."""

import time
from collections.abc import Callable
from dataclasses import replace

from launch.schedulers import allocation
from launch.supervisor import fork_server, job_spec
from launch.supervisor.fork_server import Lazy
from launch.supervisor.node import Workload, supervise
from trainer.config.schema import Config
from trainer.config.schema.placement import PlacementConfig, RunConfig
from trainer.config.tree import to_tree
from trainer.run import user_code
from trainer.run.directory import RunDir, new_name
from trainer.utils.errors import EXIT_INTERRUPTED, FatalError
from trainer.utils.signals import StopFlag

TRAIN = Lazy("launch.workloads.training_rank:train")
_WARM_UP = Lazy("launch.workloads.training_rank:warm_up")
_COMMAND = Lazy("launch.workloads.command:run")


def run(
    config: Config, launched_at: float, stop: StopFlag, rank: Callable[..., bool] = TRAIN
) -> int:
    """Supervises this node's ranks, which run `rank`, to the end. Returns the exit code."""
    preload = fork_server.needs(config)
    fork_server.start(*preload)
    config = replace(config, run=RunConfig(config.run.dir or new_name()))
    job = allocation.current()
    kept = job.is_requeued and user_code.stored(RunDir(config.run.dir or ""), job.job["id"])
    sources = kept or user_code.read_ahead(to_tree(config))
    spec = job_spec.training_spec(config, sources)
    work = Workload(config, spec, rank, (config,), preload, launched_at, sources, _WARM_UP)
    return supervise(work, stop)


def run_command(config: PlacementConfig, command: list[str], stop: StopFlag) -> int:
    """Supervises this node's ranks, which each run `command`. Returns the exit code."""
    fork_server.start()
    spec = job_spec.command_spec(config, command)
    return supervise(Workload(config, spec, _COMMAND, (config, command), []), stop)


def run_sweep(configs: list[Config], titles: list[str], stop: StopFlag) -> int:
    """Runs the jobs one after the other, and returns the worst exit code."""
    fork_server.start(*(name for config in configs for name in fork_server.needs(config)))
    for config in configs:
        job_spec.training_spec(config)
    worst = 0
    for title, config in zip(titles, _separate(configs), strict=True):
        print(title, flush=True)
        try:
            if run(config, time.time(), stop) == EXIT_INTERRUPTED:
                return EXIT_INTERRUPTED
        except FatalError as error:
            worst = max(worst, error.report())
    return worst


def _separate(configs: list[Config]) -> list[Config]:
    """Gives each job a numbered folder wherever jobs would otherwise share one."""
    sweep_dir = new_name()
    runs = _numbered([config.run.dir or sweep_dir for config in configs])
    stores = _numbered([config.checkpoint.dir for config in configs])
    return [
        replace(config, run=RunConfig(run), checkpoint=replace(config.checkpoint, dir=store))
        for config, run, store in zip(configs, runs, stores, strict=True)
    ]


def _numbered(folders: list[str | None]) -> list[str | None]:
    if len(set(folders)) == len(folders) > 1:
        return folders
    return [folder and f"{folder.rstrip('/')}/{number}" for number, folder in enumerate(folders)]
