"""Where ZeRO keeps each parameter's fp32 master. All use of its private names is here."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import deepspeed
import torch.distributed as dist
from torch import Tensor, nn

from trainer.distributed.shards import LocalShards, TensorShard
from trainer.strategies.state import MasterWeight
from trainer.utils.errors import InputError


def partition_one_by_one(
    named: dict[str, Any], allocate: Callable[[str], None], config: dict[str, Any]
) -> None:
    """Allocates each parameter and partitions it for ZeRO-3, before the next one.

    Left to itself, the engine would take the whole model and only then partition it.
    """
    first = None
    for name, parameter in named.items():
        allocate(name)
        if first is None:
            first = parameter
            holder = nn.ParameterList([parameter])
            deepspeed.zero.Init(holder, config_dict_or_path=config, dtype=parameter.dtype)
        else:
            first.convert_to_zero_parameters([parameter])


def usual_optimizer() -> Any:
    """A context in which ZeRO-1 keeps its usual optimizer, though it accumulates bf16 in fp32.

    The engine would take `BF16_Optimizer`, which applies a gradient that is not finite.
    """
    return mock.patch.object(
        deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", return_value="zero_optimization"
    )


def require_all_taken(optimizer: Any, named: dict[str, Any]) -> None:
    """Refuses an optimizer that leaves a trainable parameter out of its groups.

    ZeRO makes a master only for what is in a group, and takes any other weight for frozen.
    """
    taken = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in named.items():
        if parameter.requires_grad and parameter not in taken:
            raise InputError(
                f"the optimizer leaves out {name}, and strategy=deepspeed needs it to take every "
                "trainable parameter; freeze that one, or use strategy=fsdp"
            )


def drop_spare_copy(optimizer: Any) -> None:
    """Makes each ZeRO-3 master share its weight's memory, where dtype and device agree.

    In fp32, ZeRO-3 would hold each shard twice: as the weight and as its master.
    """
    pairs = zip(
        optimizer.fp32_partitioned_groups_flat, optimizer.fp16_partitioned_groups_flat, strict=True
    )
    for master, weight in pairs:
        if (master.dtype, master.device) == (weight.dtype, weight.device):
            master.data = weight.data


def master_weight_of(
    optimizer: Any, name: str, parameter: Any, shard: TensorShard
) -> MasterWeight | None:
    """Finds this rank's part of `parameter` in ZeRO's flat masters; None if it has none.

    `shard` is what tensor parallelism has left of the parameter on this rank.
    """
    if hasattr(parameter, "ds_tensor"):
        size = parameter.ds_tensor.ds_numel
        start = dist.get_rank() * size
        # The last ranks' partitions end in padding.
        count = max(0, min(size, parameter.ds_numel - start))
        master = parameter.ds_tensor
        offset = 0
        if parameter.requires_grad:
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            master = optimizer.fp32_partitioned_groups_flat[group]
    elif not parameter.requires_grad:
        return MasterWeight(name, parameter, shard.holding)
    elif mapping := parameter._hp_mapping:
        master = optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
        offset = mapping.hp_fragment_address.start
        count = mapping.hp_fragment_address.numel
        start = mapping.lp_fragment_address.start
    else:
        return None
    return MasterWeight(name, master, functools.partial(_select, shard, offset, count, start))


def _select(shard: TensorShard, offset: int, count: int, start: int, flat: Tensor) -> LocalShards:
    """Views `count` values of `flat` from `offset` on as the shard's elements from `start` on."""
    return shard.holding(flat.detach()[offset : offset + count], start)


def push_masters(optimizer: Any) -> None:
    """Copies the fp32 masters, after a change, into the weights that the model computes with."""
    if not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        optimizer.update_lp_params()
        return
    optimizer._partition_all_parameters()
    for group in range(len(optimizer.fp32_partitioned_groups_flat)):
        optimizer._reassign_or_swap_out_partitioned_parameters(group)
    if kept_whole := optimizer.persistent_parameters:
        kept_whole[0].all_gather(kept_whole)
