"""Supervises one training run, or a sweep of them."""

import contextlib
import os
import time
from dataclasses import replace

import torch

from launch.doctor import quick
from launch.schedulers import allocation
from launch.schedulers.allocation import node_fault
from launch.supervisor import fork_server, job_spec
from launch.supervisor.node import Workload, supervise
from launch.supervisor.rank_main import end_with_supervisor
from launch.supervisor.rendezvous import failures
from trainer.config.schema import Config
from trainer.config.schema.model import HFModelConfig
from trainer.config.schema.placement import RunConfig
from trainer.config.secrets import remember_secrets, scrub
from trainer.config.tree import to_tree
from trainer.data import hub
from trainer.data.formats import registry
from trainer.distributed.allocated_gpus import missing_gpus
from trainer.models.hf.weights import weights_folder
from trainer.run import user_code
from trainer.run.directory import RunDir, new_name
from trainer.training.supervision import Supervision
from trainer.utils.errors import EXIT_INTERRUPTED, FatalError, NodeFault, Unavailable
from trainer.utils.signals import StopFlag


def run(config: Config, launched_at: float, stop: StopFlag) -> int:
    """Supervises this node's ranks until the run ends, and returns the exit code."""
    config = replace(config, run=RunConfig(config.run.dir or new_name()))
    job = allocation.current()
    kept = job.is_requeued and user_code.stored(RunDir(config.run.dir or ""), job.job["id"])
    sources = kept or user_code.read_ahead(to_tree(config))
    spec = job_spec.training_spec(config, sources)
    preload = fork_server.needs(config)
    work = Workload(config, spec, train_in_rank, (config,), preload, launched_at, sources, warm_up)
    return supervise(work, stop)


def run_sweep(configs: list[Config], titles: list[str], stop: StopFlag) -> int:
    """Runs the jobs one after the other, and returns the worst exit code."""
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


def train_in_rank(config: Config, supervision: Supervision) -> bool:
    """Trains in a supervised rank. Returns False if a signal has ended it."""
    from trainer.training import worker  # The fork server has it, and the supervisor needs none.

    remember_secrets(to_tree(config))
    # Or under `train.device=auto`, a node that has lost its only GPU would go on with its CPU.
    if supervision.gpus and (left := torch.cuda.device_count()) < supervision.gpus:
        raise NodeFault(f"the node has lost a GPU: it had {supervision.gpus}, and shows {left}")
    # The supervisor has counted GPUs without starting CUDA, which an old driver still fails.
    if message := missing_gpus(config.train.device):
        raise NodeFault(message) if supervision.proven else node_fault(config.launch, message)
    try:
        if config.launch.check and not config.launch.single_node:
            quick.check(config, supervision)
        return worker.run(config, None, supervision) is not None
    except Unavailable as error:
        if not supervision.proven:
            raise
        rank = int(os.environ["RANK"]) if error.rank is None else error.rank
        failure = failures.from_exception(rank, 0, OSError(str(error)))
        failure = replace(failure, reason=scrub(str(error)), bad_input=True)
        raise failures.ReportedFailure(failure) from None


def warm_up(config: Config) -> None:
    """Downloads and tokenises on a spare what the ranks would have to when it joins."""
    end_with_supervisor()
    os.nice(19)
    # The ranks will report any error. The user's own code may expect to run in a rank.
    with (
        contextlib.suppress(Exception),
        open(os.devnull, "w") as silence,  # noqa: PTH123
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        if not registry.is_users_code(config.data):
            hub.pin(RunDir(config.run.dir or "").hub_commits())
            registry.load(config)
            if isinstance(config.model, HFModelConfig) and config.model.pretrained:
                weights_folder(config.model)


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
