"""Supervises one training run, a sweep of them, or a user's command."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launch.schedulers import allocation
from launch.supervisor import fork_server, job_spec
from launch.supervisor.fork_server import Lazy
from launch.supervisor.node import Workload, supervise
from launch.workloads.child import zygote_of
from launch.workloads.script import Script
from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.placement import RunConfig
from trainer.config.tree import to_tree
from trainer.run import user_code
from trainer.run.directory import RunDir, new_name
from trainer.utils.channel import SECRET_VARIABLE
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
    sources = _kept_sources(RunDir(config.run.dir or "")) or user_code.read_ahead(to_tree(config))
    spec = job_spec.training_spec(config, sources)
    work = Workload(config, spec, rank, (config,), preload, launched_at, sources, _WARM_UP)
    return supervise(work, stop)


def run_command(config: CommandConfig, command: list[str], stop: StopFlag) -> int:
    """Supervises this node's ranks, which each run `command`. Returns the exit code."""
    launched_at = time.time()
    fork_server.start()
    # A script may change its working folder.
    run_dir = RunDir(RunDir(config.run.dir or "").path.absolute())
    folder = config.checkpoint.folder and str(
        Path(config.checkpoint.folder).expanduser().absolute()
    )
    checkpoint = replace(config.checkpoint, dir=folder or config.checkpoint.dir)
    config = replace(config, run=RunConfig(str(run_dir.path)), checkpoint=checkpoint)
    script = Script.of(command)
    sources = (_kept_sources(run_dir) or script.read()) if script else {}
    spec = job_spec.command_spec(config, command, sources)
    environment = command_environment(spec.ranks_per_node)
    with zygote_of(script, sources, environment) if script else contextlib.nullcontext() as zygote:
        arguments = (config, command, zygote)
        return supervise(
            Workload(config, spec, _COMMAND, arguments, [], launched_at, sources), stop
        )


def command_environment(local_ranks: int) -> dict[str, str]:
    """This process's environment without the run's secret, and with torchrun's defaults."""
    defaults = {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": "1"} if local_ranks > 1 else {})
    return defaults | {name: value for name, value in os.environ.items() if name != SECRET_VARIABLE}


def _kept_sources(run_dir: RunDir) -> user_code.Sources:
    """The user's files as the job first found them, if it has been requeued."""
    job = allocation.current()
    return user_code.stored(run_dir, job.job["id"]) if job.is_requeued else {}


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
