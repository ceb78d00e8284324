"""Expert parallelism: each rank of a group keeps some of the experts, and the tokens travel."""

from typing import Any

from torch import nn
from torch.distributed.tensor import Shard

from trainer.models.spec import experts_of


def parallelise(model: nn.Module, group: Any) -> None:
    """Leaves each module of experts with this rank's share of them, in place."""
    ranks = group.size()
    for module in experts_of(model):
        for name, weight in list(module.named_parameters(recurse=False)):
            own = weight.detach().chunk(ranks)[group.rank()].clone()
            setattr(module, name, nn.Parameter(own, weight.requires_grad))
        module.expert_group = group


def placement(weight: nn.Parameter, ranks: int) -> Shard:
    """Shards dim 0 if the number of experts divides by the ranks, and else dim 1.

    Otherwise a few ranks would hold them all, and the others only padding.
    """
    experts, rows, *_ = weight.shape
    return Shard(1) if experts % ranks and not rows % ranks else Shard(0)
