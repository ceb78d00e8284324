"""Reads from a built model and its spec in which ways it can be split, and where."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from trainer.config.support import NO_ATTENTION, NO_EXPERTS, Splits
from trainer.models.plan import LibraryPlan, SplitPlan, submodule
from trainer.models.spec import experts_of, spec_of
from trainer.utils.errors import InputError


def splits_of(model: nn.Module, positions: int | None) -> Splits:
    """What `trainer.config.support` has to know. A sample of text has so many `positions`."""
    spec = spec_of(model)
    name = type(model).__name__
    no_plan = f"cannot split {name}: it has no single list of blocks"
    if spec.users_code:
        no_plan = f"needs to know how to split {name}, from its split_plan = trainer.SplitPlan(...)"
    stacks = experts_of(model)
    plan = spec.plan
    obstacles = {
        "pp": None if plan else no_plan,
        "tp": None if plan else no_plan,
        "cp": None if spec.takes_boundaries else NO_ATTENTION,
        "ep": None if stacks else NO_EXPERTS,
    }
    obstacles |= {key: f"cannot split {name}: {why}" for key, why in spec.obstacles.items()}
    if spec.has_penalty:
        obstacles["cp"] = "does not go with the router's balance loss"
    sizes = {}
    try:
        sizes = _tp_sizes(model, plan) if plan and not obstacles["tp"] else {}
    except InputError as error:
        obstacles["tp"] = f"cannot follow the model's {error}"
    by_position = plan and plan.sequence_parallel and spec.is_chain
    return Splits(
        obstacles={key: obstacle for key, obstacle in obstacles.items() if obstacle},
        tp=sizes,
        positions={"the sequence's length": positions} if by_position and positions else {},
        heads={"num_attention_heads": spec.heads} if spec.heads else {},
        experts={"the number of experts": stacks[0].num_experts} if stacks else {},
        blocks={"the number of blocks": len(plan.block_list(model))} if plan else {},
        needs_fsdp_for_tp=isinstance(plan, LibraryPlan)
        and bool(plan.gathered or plan.sliced or plan.latent),
    )


def _tp_sizes(model: nn.Module, plan: SplitPlan) -> dict[str, int]:
    if not plan.columns or not (plan.rows or isinstance(plan, LibraryPlan)):
        raise InputError("split_plan: it needs columns and rows")
    sizes = {"split_plan.heads": plan.heads} if plan.heads else {}
    for block, name, dim, _ in tensor_parallel_layers(model):
        key = f"{name}.{'in' if dim else 'out'}_features"
        size = block.get_parameter(f"{name}.weight").shape[dim]
        sizes[key] = math.gcd(size, sizes.get(key, 0))  # The blocks may differ.
    return sizes


class CutLayer(NamedTuple):
    """A linear layer of a block that tensor parallelism shards."""

    block: nn.Module
    name: str
    # The dimension of its weight that is cut: 0 for a column layer, and 1 for a row layer.
    dim: int
    # The plan's layer, of which this one may be a part.
    planned: str


def tensor_parallel_layers(model: nn.Module) -> Iterator[CutLayer]:
    """Yields each linear layer that tensor parallelism shards. It refuses a plan with a fault."""
    plan = spec_of(model).plan
    assert plan
    uses = parameter_uses(model)
    for block in plan.block_list(model):
        for dim, names in enumerate((plan.columns, plan.rows)):
            for planned in plan.names_in(block, names):
                for name in _linear_parts(block, planned, dim):
                    if uses[submodule(block, name, nn.Linear).weight] > 1:
                        raise InputError(
                            f"split_plan: {name} shares its weight, so it cannot be cut"
                        )
                    yield CutLayer(block, name, dim, planned)
        if not getattr(plan, "tried", False):
            _refuse_unsharded_parameters(block, plan)


def _linear_parts(block: nn.Module, name: str, dim: int) -> list[str]:
    """The layer itself; or under LoRA its base, and the adapter's half on the side that is cut."""
    layer = submodule(block, name)
    if not has_adapter(layer) or any(layer.use_dora.values()):
        return [name]
    half = "lora_B" if dim == 0 else "lora_A"
    return [f"{name}.base_layer", *(f"{name}.{half}.{adapter}" for adapter in layer.lora_A)]


def has_adapter(layer: nn.Module) -> bool:
    """Whether it is one of peft's LoRA layers."""
    return hasattr(layer, "base_layer") and hasattr(layer, "lora_A")


def per_head_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that stay whole, and get from each rank the gradient of its own heads."""
    plan = spec_of(model).plan
    assert plan
    parameters: list[nn.Parameter] = []
    for block in plan.block_list(model):
        for name in plan.names_in(block, plan.per_head):
            parameters += submodule(block, name).parameters()
        parameters += map(block.get_parameter, plan.names_in(block, getattr(plan, "sliced", ())))
    return parameters


def _refuse_unsharded_parameters(block: nn.Module, plan: SplitPlan) -> None:
    """Refuses an unsharded parameter in the module of a column layer.

    Between a column and a row layer, each rank would see only part of its gradient.
    """
    regions = tuple(f"{name.rpartition('.')[0]}." for name in plan.columns)
    planned = tuple(f"{name}." for name in (*plan.columns, *plan.rows, *plan.per_head))
    for name, _ in block.named_parameters():
        if name.startswith(regions) and not name.startswith(planned):
            raise InputError(
                f"split_plan: {name} lies in the module of a column layer, "
                "and is neither a column nor a row; move it out of that module, "
                "or name its module in per_head if that treats each head alike"
            )


def parameter_uses(model: nn.Module) -> Counter[nn.Parameter]:
    """Counts the names under which the model has each parameter. A tied one has several."""
    return Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
