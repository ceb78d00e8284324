"""Runs a few steps under a layout and in one process, and compares them."""

import sys
from dataclasses import replace
from typing import NamedTuple

from launch.supervisor import job_spec
from launch.supervisor.ranks import run_ranks
from launch.workloads.curves import gap
from trainer.config.schema import Config
from trainer.config.schema.strategy import DDPConfig
from trainer.health.failures import Failure
from trainer.training import trial
from trainer.training.trial import Trial
from trainer.utils.errors import FatalError, InputError
from trainer.utils.output import printable


class Comparison(NamedTuple):
    """The two trials, and at each step the larger gap of their losses and their gradient norms."""

    single: Trial
    layout: Trial
    ranks: int
    gaps: list[float]


def compare(config: Config, steps: int) -> Comparison:
    """Runs both trials on this node."""
    one_node = replace(config.launch, nodes=1, min_nodes=None)
    ranks = job_spec.training_spec(replace(config, launch=one_node)).ranks_per_node
    layout = _run_trial(config, ranks, steps)
    train = config.train
    if layout.norm_batch:
        train = replace(train, norm_batch=layout.norm_batch, micro_batch=None)
    single = _run_trial(replace(config, strategy=DDPConfig(), train=train), 1, steps)
    losses = map(gap, single.loss, layout.loss)
    norms = map(gap, single.grad_norm, layout.grad_norm)
    return Comparison(single, layout, ranks, list(map(max, losses, norms)))


def _run_trial(config: Config, ranks: int, steps: int) -> Trial:
    results = run_ranks(ranks, trial.run, config, steps)
    if not isinstance(results, Failure):
        return results[0]
    if results.exit_code:
        raise (InputError if results.exit_code == 2 else FatalError)(results.reason)
    sys.stderr.write(printable(results.traceback))
    raise FatalError(f"rank {results.rank} of {ranks} failed: {results.reason}")
