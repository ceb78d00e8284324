"""Tensor parallelism on the layers of DeepSpeed's AutoTP, which itself aborts in a pipeline."""

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer, set_autotp_mode
from torch import nn

from trainer.distributed.shards import TensorShard
from trainer.models.splits import per_head_parameters, tensor_parallel_layers


def parallelise(model: nn.Module, group: Any) -> dict[nn.Parameter, TensorShard]:
    """Shards the plan's layers in place, and returns this rank's shard of each such parameter."""
    set_autotp_mode(training=True)
    _disable_inference_all_reduce()
    rank = dist.get_rank(group)
    ranks = dist.get_world_size(group)
    shards = {}
    for block, name, dim, _ in list(tensor_parallel_layers(model)):
        linear = block.get_submodule(name)
        for parameter in linear.parameters():
            if dim < parameter.ndim:  # A row layer's bias stays whole.
                shards[parameter] = TensorShard.whole(parameter.shape).chunk(dim, rank, ranks)
                parameter.data = torch.chunk(parameter.data, ranks, dim)[rank].clone()
        layer_class = LinearLayer if dim == 0 else LinearAllreduce
        # The group is set afterwards. Given it here, the layer would shard the weight again, by
        # rules of its own that may split a head.
        layer = layer_class(linear, None)
        layer.mp_group = group
        layer.is_tp_parallel = True
        block.set_submodule(name, layer)
    return shards


def sum_per_head_gradients(model: nn.Module, held: set[nn.Parameter], group: Any) -> None:
    """Makes each backward pass add up the gradients that the ranks' heads give a `held` weight."""

    def summed(gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.clone()
        dist.all_reduce(total, group=group)
        return total

    for parameter in per_head_parameters(model):
        if parameter in held and parameter.requires_grad:
            parameter.register_hook(summed)


def _disable_inference_all_reduce() -> None:
    """Makes DeepSpeed use its ordinary all-reduce in evaluation too.

    On two GPUs, DeepSpeed's all-reduce for inference would first build a CUDA extension. A build
    that is killed leaves a lock, for which every later start waits without end.
    """
    deepspeed.comm.inference_all_reduce = deepspeed.comm.all_reduce
