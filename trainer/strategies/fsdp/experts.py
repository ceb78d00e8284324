"""Expert parallelism: each rank of a group keeps some of the experts, and the tokens travel."""

import types
from typing import Any

from torch import nn
from torch.distributed.tensor import Shard

from trainer.models.experts import Experts, experts_of
from trainer.utils.errors import InputError, require_divisor


def parallelise(model: nn.Module, group: Any) -> None:
    """Leaves each module of experts with this rank's share of them, in place."""
    ranks = group.size()
    if not (modules := experts_of(model)):
        raise InputError(
            f"strategy.ep={ranks} needs Mixtral, Qwen3-MoE or model=llama with model.experts, and "
            f"{type(model).__name__} is none of those; use strategy.ep=1"
        )
    if any(hasattr(module, "parameter_name") for module in model.modules()):
        raise InputError(f"strategy.ep={ranks} cannot split experts that have LoRA adapters")
    for module in modules:
        require_divisor("strategy.ep", ranks, "the number of experts", module.num_experts)
        for name, weight in list(module.named_parameters(recurse=False)):
            own = weight.detach().chunk(ranks)[group.rank()].clone()
            setattr(module, name, nn.Parameter(own, weight.requires_grad))
        module.expert_group = group
        module.forward = types.MethodType(Experts.forward, module)


def placement(weight: nn.Parameter, ranks: int) -> Shard:
    """Where FSDP cuts a stack of experts: between them if they go round, and else by rows.

    Otherwise a few ranks would hold them all, and the others only padding.
    """
    experts, rows, _ = weight.shape
    return Shard(1) if experts % ranks and not rows % ranks else Shard(0)
