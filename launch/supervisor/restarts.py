"""Trains one run to its end, starting the ranks again when one of them fails."""

import socket
import sys

from launch.supervisor import warm
from trainer.config import Config
from trainer.errors import FatalError, InputError
from trainer.layout import check_ranks, data_ranks
from trainer.run.directory import RunDir
from trainer.settings import deepspeed_json
from trainer.settings.secrets import scrub


def check(configs: list[Config]) -> None:
    """Refuses a sweep in which any job does not fit this node."""
    warm.start(*(config.strategy.name for config in configs))
    for config in configs:
        count_ranks(config)


def supervise(config: Config) -> None:
    warm.start(config.strategy.name)
    from launch.supervisor.agent import Failure, run_ranks
    from trainer.checkpoint.store import CheckpointStore

    assert config.run.dir
    run = RunDir(config.run.dir)
    store = CheckpointStore(run.checkpoints(config.checkpoint.dir))
    ranks = count_ranks(config)
    restarts, saved = 0, store.steps()
    while isinstance(failure := run_ranks(ranks, _train, config), Failure):
        if isinstance(failure.fatal, InputError):
            raise failure.fatal
        if run.exists():
            cause = "diverged" if failure.fatal else "crash"
            host = socket.gethostname()
            run.event("failure", rank=failure.rank, host=host, cause=cause, reason=failure.reason)
        if failure.fatal:
            raise failure.fatal
        if store.steps() != saved:
            restarts, saved = 0, store.steps()
        summary = scrub(f"rank {failure.rank} failed: {failure.reason}")
        if restarts == config.launch.max_restarts:
            sys.stderr.write(scrub(failure.traceback))
            raise FatalError(f"{summary}; giving up after {restarts} restarts without progress")
        restarts += 1
        print(f"pitstop: {summary}; restart {restarts}", file=sys.stderr, flush=True)


def count_ranks(config: Config) -> int:
    """How many to start. It refuses a layout that does not fit them."""
    import torch

    gpus = 0 if config.train.device == "cpu" else torch.cuda.device_count()
    if config.train.device == "cuda" and not gpus:
        raise InputError("train.device=cuda, but this node shows no GPU")
    ranks = config.launch.nproc or gpus or 1
    if 0 < gpus < ranks:
        raise InputError(
            f"launch.nproc={ranks} needs {ranks} GPUs and this node shows {gpus}; "
            "lower it, or set train.device=cpu"
        )
    check_ranks(config, ranks, ranks)
    deepspeed_json.tuning(config, data_ranks(config, ranks))
    return ranks


def _train(config: Config) -> None:
    from trainer import worker

    worker.run(config)
