"""Applies a split plan to a layout, and checks that a model can be sharded."""

import itertools
import math
from dataclasses import replace

import torch
from torch import nn

from trainer.data.batching.loader import BatchSplit
from trainer.models.plan import LibraryPlan, check_chain
from trainer.models.spec import spec_of
from trainer.models.stages import Stage
from trainer.strategies import StrategyInputs
from trainer.utils.errors import InputError


def stage_layers(setup: StrategyInputs, stages: int) -> list[list[nn.Module]]:
    """Divides the model's layers into `stages` pipeline stages.

    Extra blocks go to the first stages, because the head makes the last one costly.
    """
    key = f"strategy.pp={setup.dims.pp}"
    if setup.task.calls_the_model:
        split = key if setup.dims.pp > 1 else f"strategy=fsdp with strategy.tp={setup.dims.tp}"
        raise InputError(
            f"the task {setup.task.name} has a forward that calls the model, and {split} runs the "
            "model layer by layer; use strategy.tp=1 strategy.pp=1"
        )
    spec = spec_of(setup.model)
    plan = spec.plan
    assert plan
    if spec.users_code:
        check_chain(setup.model, plan, setup.example)
    elif not isinstance(setup.example, torch.Tensor):
        raise InputError(
            f"{key} runs this model stage by stage, on tokens alone; "
            "let the data set give (input_ids, labels) pairs, padded on the right"
        )
    blocks = len(plan.block_list(setup.model))
    size, extra = divmod(blocks, stages)
    cuts = [stage * size + min(stage, extra) for stage in range(stages + 1)]
    layers: list[list[nn.Module]]
    if isinstance(plan, LibraryPlan):
        layers = [[Stage(setup.model, plan, range(*span))] for span in itertools.pairwise(cuts)]
    else:
        chain = plan.chain(setup.model)
        cuts = [0, *(len(plan.before) + cut for cut in cuts[1:-1]), len(chain)]
        layers = [chain[start:stop] for start, stop in itertools.pairwise(cuts)]
    for number, stage in enumerate(layers):
        if not any(p.requires_grad for layer in stage for p in layer.parameters()):
            raise InputError(
                f"{key} leaves stage {number} with no trainable parameters; "
                "freeze fewer layers, or use strategy.pp=1"
            )
    return layers


def tied_parameters(stages: list[list[nn.Module]]) -> list[nn.Parameter]:
    """The parameters that the first and the last stage share. No other stages may share any."""
    held = [dict.fromkeys(p for layer in stage for p in layer.parameters()) for stage in stages]
    tied = [parameter for parameter in held[0] if len(held) > 1 and parameter in held[-1]]
    if sum(map(len, held)) - len(tied) != len(set().union(*held)):
        raise InputError("only the first and the last stage of a pipeline can share a weight")
    return tied


def free_other_stages(model: nn.Module, local_stages: list[nn.Module]) -> None:
    """Frees the weights that only other ranks' stages use."""
    kept = {parameter for module in local_stages for parameter in module.parameters()}
    for parameter in model.parameters():
        if parameter not in kept and not parameter.is_meta:
            getattr(parameter, "_local_tensor", parameter).data = torch.empty(0)


def batch_split(setup: StrategyInputs) -> BatchSplit:
    """How this rank takes its part of each batch. A pipeline needs equal micro-batches."""
    dims = setup.dims
    rank = dims.dp_rank(setup.world.rank)
    batch = setup.train.largest_batch
    if groups := setup.norm_groups:
        split = BatchSplit(rank, dims.dp, math.ceil(groups.size / groups.team), groups=groups)
        passes = dims.pp * math.ceil(batch / (split.capacity * dims.pp))
        return replace(split, passes=passes) if dims.pp > 1 else split
    if dims.pp == 1:
        return BatchSplit(rank, dims.dp, setup.micro_batch)
    return BatchSplit(rank, dims.dp, *dims.equal_micro_batches(batch, setup.micro_batch))


def require_one_dtype(
    model: nn.Module, key: str, dtypes: tuple[torch.dtype, ...], frozen_too: bool = False
) -> None:
    """Refuses a model unless all its weights have the same one of `dtypes`.

    An engine that shards keeps weights in flat buffers, which have a single dtype.
    """
    named = {n: p for n, p in model.named_parameters() if p.requires_grad or frozen_too}
    present = {parameter.dtype for parameter in named.values()}
    expected = next((dtype for dtype in dtypes if dtype in present), dtypes[0])
    for name, parameter in named.items():
        if parameter.dtype != expected:
            remedy = "" if parameter.requires_grad else ", or make it a buffer"
            raise InputError(
                f"{key} holds all weights as {expected}, and {name} is {parameter.dtype}; "
                f"use strategy=ddp{remedy}"
            )


def require_unwritten(written: set[str], key: str) -> None:
    """Refuses a model whose forward pass changes parameters; `written` has their names."""
    if written:
        raise InputError(
            f"the model's forward pass changes the parameter {min(written)}, and under {key} it "
            "only has a copy, so the change would be lost; use strategy=ddp"
        )


def has_batch_norm(model: nn.Module) -> bool:
    """Whether any module of `model` is a batch norm."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def holds_16_bit_weights(setup: StrategyInputs) -> bool:
    """Whether a sharding engine should compute with 16-bit copies of the weights.

    Batch norm needs fp32 weights beside its statistics, so with it autocast alone does the work.
    """
    return setup.dtype != torch.float32 and not has_batch_norm(setup.model)


def hold_base_in_16_bits(setup: StrategyInputs) -> None:
    """Gives the frozen matrices under LoRA the type that they are computed in, if that is less."""
    if not holds_16_bit_weights(setup):
        return
    for name in spec_of(setup.model).base_names:
        parameter = setup.model.get_parameter(name)
        if parameter.ndim >= 2 and parameter.is_floating_point():
            parameter.data = parameter.data.to(setup.dtype)
