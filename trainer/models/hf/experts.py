"""Has Pitstop run the experts that follow the `ExpertsInterface` of `transformers`."""

import types
from typing import Any

from torch import Tensor, nn

from trainer.models import experts
from trainer.models.spec import ModelSpec


def adopt(model: Any, spec: ModelSpec) -> None:
    """Gives the model's experts our forward pass, which can spread them over ranks."""
    stacks = {name: one for name, one in model.named_modules() if hasattr(one, "has_gate")}
    counts = {len(weight) for stack in stacks.values() for weight in stack.parameters()}
    counts |= {getattr(stack, "num_experts", 0) for stack in stacks.values()}
    has_norm = any(getattr(stack, "has_post_expert_norm", False) for stack in stacks.values())
    if len(counts) != 1 or has_norm:
        spec.obstacles["ep"] = "it has no experts of the usual form in transformers"
        return
    for stack in stacks.values():
        vars(stack).update(expert_group=None, chosen=None, forward=types.MethodType(_run, stack))
    spec.experts = list(stacks)


def _run(
    stack: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **more: Any
) -> Tensor:
    return experts.route(stack, hidden_states, top_k_index, top_k_weights, **more)


def adapt_by_factors(model: nn.Module, spec: ModelSpec) -> None:
    """Has peft's wrappers hand their adapters to the experts, which may lie deeper in them now.

    peft would add each adapter's product to all experts' weights, in every pass.
    """
    for number, name in enumerate(spec.experts):
        while hasattr(wrapper := model.get_submodule(name), "parameter_name"):
            wrapper.forward = types.MethodType(_with_adapter, wrapper)
            name += ".base_layer"
        spec.experts[number] = name


def _with_adapter(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    for name in () if wrapper.disable_adapters else wrapper.active_adapters:
        # As `get_delta_factors`, which would cast them to the type of a packed weight.
        right = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
        left = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
        factors = (left, right) if wrapper._did_swap_in_out_features else (right.mT, left.mT)
        adapter = {wrapper.parameter_name: (*factors, wrapper.scaling[name])}
        kwargs["adapters"] = kwargs.get("adapters", {}) | adapter
    return wrapper.base_layer(*args, **kwargs)
