"""Builds the `JobSpec`: how many ranks a node starts, and which node counts fit the layout."""

import hashlib
from typing import Any

from launch.schedulers.allocation import node_fault
from launch.supervisor.rendezvous.messages import JobSpec
from trainer.config.schema import Config
from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import public_tree
from trainer.config.tree import flatten
from trainer.distributed.rank_counts import node_counts
from trainer.run import user_code

# These may differ between the nodes of one run.
_PER_NODE_KEYS = (
    "run.dir",
    "checkpoint.dir",
    "data.path",
    "data.val_path",
    "data.cache",
    "launch.address",
    "launch.endpoint",
    "slurm.",
    "k8s.",
)


def training_spec(config: Config, sources: user_code.Sources | None = None) -> JobSpec:
    """Returns the spec of a `pitstop train` job. It raises if the layout does not fit."""
    ranks = count_ranks(config)
    return JobSpec(
        config.launch,
        node_counts(config, ranks),
        ranks,
        _shared_config(config, ranks),
        code=user_code.digests(sources or {}),
        retry_seconds=config.checkpoint.retry_seconds,
    )


def command_spec(config: PlacementConfig, command: list[str]) -> JobSpec:
    """Returns the spec of a `pitstop exec` job, which accepts any node count in its range."""
    import torch

    launch = config.launch
    ranks = launch.nproc or torch.cuda.device_count() or 1
    # Only a digest of the command is shared, because a refused node prints what differs.
    digest = hashlib.sha256(ascii(command).encode()).hexdigest()[:8]
    counts = list(range(launch.fewest_nodes, launch.nodes + 1))
    shared = _shared_config(config, ranks) | {"the command": digest}
    return JobSpec(launch, counts, ranks, shared, is_user_command=True)


def _shared_config(config: PlacementConfig, ranks: int) -> dict[str, Any]:
    """Returns the flattened config keys that must be equal on all nodes."""
    flat = flatten(public_tree(config)).items()
    return {k: v for k, v in flat if not k.startswith(_PER_NODE_KEYS)} | {"launch.nproc": ranks}


def count_ranks(config: Config) -> int:
    """Returns the number of ranks on this node. It raises if the node has too few GPUs."""
    import torch

    from trainer.distributed.allocated_gpus import missing_gpus

    gpus = 0 if config.train.device == "cpu" else torch.cuda.device_count()
    if config.train.device == "cuda" and not gpus:
        raise node_fault(config.launch, "train.device=cuda, but this node shows no GPU")
    if not gpus and (message := missing_gpus(config.train.device)):
        raise node_fault(config.launch, message)
    ranks = config.launch.nproc or gpus or 1
    if 0 < gpus < ranks:
        raise node_fault(
            config.launch,
            f"launch.nproc={ranks} needs {ranks} GPUs and this node shows {gpus}; "
            "lower it, or set train.device=cpu",
        )
    return ranks
