"""Builds the `JobSpec`: how many ranks a node starts, and which node counts fit the layout."""

import hashlib
from typing import Any

from launch.schedulers.allocation import node_fault
from launch.supervisor.fork_server import Lazy
from launch.supervisor.ranks import run_ranks
from launch.supervisor.rendezvous.messages import JobSpec
from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import public_tree
from trainer.config.tree import flatten
from trainer.distributed.rank_counts import node_counts
from trainer.health.failures import Failure
from trainer.run import user_code
from trainer.utils.errors import FatalError

# These may differ between the nodes of one run.
_PER_NODE_KEYS = (
    "run.dir",
    "checkpoint.dir",
    "data.path",
    "data.val_path",
    "data.media_root",
    "data.cache",
    "data.node_cache",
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


def command_spec(config: CommandConfig, command: list[str], sources: user_code.Sources) -> JobSpec:
    """Returns the spec of a `pitstop exec` job, which accepts any node count in its range."""
    launch = config.launch
    ranks = launch.nproc or find_gpus("cuda")[0] or 1
    # Only a digest of the command is shared, because a refused node prints what differs.
    digest = hashlib.sha256(ascii(command).encode()).hexdigest()[:8]
    counts = list(range(launch.fewest_nodes, launch.nodes + 1))
    shared = _shared_config(config, ranks) | {"the command": digest}
    code = user_code.digests(sources)
    return JobSpec(launch, counts, ranks, shared, True, code, config.checkpoint.retry_seconds)


def _shared_config(config: PlacementConfig, ranks: int) -> dict[str, Any]:
    """Returns the flattened config keys that must be equal on all nodes."""
    flat = flatten(public_tree(config)).items()
    return {k: v for k, v in flat if not k.startswith(_PER_NODE_KEYS)} | {"launch.nproc": ranks}


def count_ranks(config: Config) -> int:
    """Returns the number of ranks on this node. It raises if the node has too few GPUs."""
    gpus, missing = find_gpus(config.train.device)
    if config.train.device == "cuda" and not gpus:
        raise node_fault(config.launch, "train.device=cuda, but this node shows no GPU")
    if missing:
        raise node_fault(config.launch, missing)
    ranks = config.launch.nproc or gpus or 1
    if 0 < gpus < ranks:
        raise node_fault(
            config.launch,
            f"launch.nproc={ranks} needs {ranks} GPUs and this node shows {gpus}; "
            "lower it, or set train.device=cpu",
        )
    return ranks


def find_gpus(choice: str) -> tuple[int, str | None]:
    """What `count_gpus` answers in a rank of this node, for the `train.device` of `choice`."""
    if choice == "cpu":
        return 0, None
    found = run_ranks(1, Lazy("trainer.distributed.allocated_gpus:count_gpus"), choice)
    if isinstance(found, Failure):
        raise FatalError(f"torch cannot count this node's GPUs: {found.reason}")
    return found[0]
