"""Works out how much of each node's memory a job asks its scheduler for."""

import math
from dataclasses import replace
from typing import Any, NoReturn

from launch.planner.request import PlanRequest
from launch.schedulers.jobs import Submission
from launch.schedulers.lookup import SCHEDULERS
from trainer.config.schema import Config
from trainer.config.schema.model import DecoderConfig, HFModelConfig
from trainer.config.schema.strategy import AutoConfig
from trainer.planning import host, machines, ranking
from trainer.planning.layouts import KEYS, Layout
from trainer.utils.errors import InputError
from trainer.utils.output import print_notice

# A run measures what its ranks really take, and that must not cost it the copies.
_HEADROOM = 1.15
# The kind of node to assume, if the config names none.
_USUAL_GPU = "H100"
# For a tokenizer that only the job will load.
_USUAL_VOCABULARY = 2**17


def with_memory(name: str, submission: Submission) -> Submission:
    """Adds the memory that snapshots need to a job with GPUs for the scheduler `name`.

    A job whose ranks need more than its snapshots is left to the cluster's default, since what
    they need is only a guess. So is a model of the user's own, whose code does not run here.
    """
    config = submission.config
    scheduler = SCHEDULERS[name]
    if not (
        isinstance(config, Config)
        and isinstance(config.model, DecoderConfig | HFModelConfig)
        and config.train.device != "cpu"
        and scheduler.gpus(config)
        and not scheduler.names_memory(config)
    ):
        return submission
    try:
        layout = _layout(config, scheduler.gpus(config))
    except InputError as error:
        print_notice(
            f"the job asks for no memory, since its need is unknown ({error}); set {name}.memory"
        )
        return submission
    node = host.HostMemory.of(layout)
    if node.copies_wanted * node.shards < node.ranks and not layout.offload:
        return submission
    usable = host.USABLE * (layout.job.machine.host_memory_gib or math.inf)
    copies = node.copies_kept(usable, config.launch.snapshot_gib)
    if copies < node.copies_wanted and config.launch.snapshot_gib is None:
        lost = "the loss of a node" if copies else "each failure"
        print_notice(
            f"{lost} will go back to a checkpoint: the job and its snapshots need "
            f"{node.gib_for(node.copies_wanted):,.0f} GiB of each node, and "
            f"cluster.host_memory_gib leaves {usable:,.0f}"
        )
    return replace(submission, memory_gib=int(min(_HEADROOM * node.gib_for(copies) + 1, usable)))


class _JobRequest(PlanRequest):
    """The request of a frozen config. It reads no data or weights, which a login node may lack."""

    def __init__(self, config: Config, gpus: int) -> None:
        self.config = config
        self.given = dict.fromkeys(KEYS)
        cluster = config.cluster
        self.machine = machines.describe(replace(cluster, gpu=cluster.gpu or _USUAL_GPU))
        self.per_node = config.launch.nproc or gpus
        self.ranks = config.launch.nodes * self.per_node

    def _load_data(self, why: str) -> NoReturn:
        raise InputError("the model's size depends on the data")

    def _model_with_weights(self, info: Any) -> NoReturn:
        raise InputError("the model cannot be built without its weights")

    def _vocabulary(self) -> int:
        # A model from Hugging Face has its own, which only has to cover this.
        is_hf = isinstance(self.config.model, HFModelConfig)
        return super()._vocabulary() or (1 if is_hf else _USUAL_VOCABULARY)


def _layout(config: Config, gpus: int) -> Layout:
    """The layout that the job will run in."""
    job = _JobRequest(config, gpus).job_without_steps()
    if not isinstance(config.strategy, AutoConfig):
        return Layout(job, config.strategy, 1, False)
    if not (layouts := ranking.ranked(job)):
        raise ranking.nothing_fits(job, ranking.ranks_needed(job, job.per_node))
    return layouts[0]
