"""What the forks of a `pitstop train` supervisor run: training, and on a spare the warm-up."""

import contextlib
import os
from dataclasses import replace

import torch

from launch.doctor import quick
from launch.schedulers.allocation import node_fault
from launch.supervisor.fork_server import end_with_supervisor
from trainer.config.schema import Config
from trainer.config.schema.model import HFModelConfig
from trainer.config.secrets import remember_secrets
from trainer.config.tree import to_tree
from trainer.data import hub
from trainer.data.formats import registry
from trainer.distributed.allocated_gpus import missing_gpus
from trainer.health import failures
from trainer.models.hf.weights import weights_folder
from trainer.run.directory import RunDir
from trainer.training import worker
from trainer.training.supervision import Supervision
from trainer.utils.errors import NodeFault, Stale, Unavailable


def train(config: Config, supervision: Supervision) -> bool:
    """Trains in a supervised rank. Returns False if a signal has ended it."""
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
        step = supervision.heartbeat.step
        is_stale = isinstance(error, Stale)
        if not (supervision.proven or step or is_stale):
            if supervision.stop.raised:  # It has not trained, so there is nothing to save.
                return False
            raise
        failure = failures.from_exception(int(os.environ["RANK"]), step, error)
        failure = replace(failure, cause="data", exit_code=0, bad_input=not is_stale)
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
