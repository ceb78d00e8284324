"""How many ranks this node starts, and on how many nodes the layout can run."""

from launch.supervisor.coordinator import Terms
from trainer.config import Config
from trainer.errors import InputError
from trainer.layout import check_ranks, data_ranks
from trainer.settings import deepspeed_json
from trainer.settings.secrets import public_tree
from trainer.settings.tree import flatten

# These may differ between the nodes of one run.
_OWN_KEYS = ("run.dir", "checkpoint.dir", "data.path", "launch.address", "launch.endpoint")


def terms(config: Config) -> Terms:
    """It refuses a layout that does not fit `launch.nodes`."""
    launch, ranks, counts = config.launch, count_ranks(config), []
    for nodes in range(launch.min_nodes or launch.nodes, launch.nodes + 1):
        try:
            check_ranks(config, nodes * ranks, ranks)
            deepspeed_json.tuning(config, data_ranks(config, nodes * ranks))
            counts.append(nodes)
        except InputError:
            if nodes == launch.nodes:
                raise
    shared = {k: v for k, v in flatten(public_tree(config)).items() if k not in _OWN_KEYS}
    return Terms(launch, counts, ranks, shared | {"launch.nproc": ranks})


def count_ranks(config: Config) -> int:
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
    return ranks
