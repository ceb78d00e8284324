"""Finds a model's repeated blocks, and recomputes or compiles them. No parameter is renamed."""

import contextlib
import functools
import types
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.fx.experimental._config
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from trainer.models.experts import routes_by_itself
from trainer.models.spec import declare, spec_of
from trainer.strategies import StrategyInputs
from trainer.strategies.passes.batch_norm import SHARE
from trainer.utils.errors import InputError, suggest

# Selective recomputation saves these collectives' results, and the routing that they follow.
# An all-gather is repeated, since to save its result would undo sequence parallelism.
_NEVER_REPEATED = (
    "_c10d_functional.reduce_scatter_tensor.default",
    "_c10d_functional.all_reduce.default",
    "_c10d_functional.all_to_all_single.default",
    "aten.topk.default",
)


def name_blocks(model: nn.Module, patterns: list[str]) -> None:
    """Makes the outermost modules whose name or class matches a pattern the model's blocks."""
    if not patterns:
        return
    spec = spec_of(model)
    if spec.is_chain:
        raise InputError("this model's split_plan names its blocks; remove train.blocks")
    lists = nn.ModuleList | nn.ModuleDict  # They have no forward pass.
    candidates = {
        name: type(module).__name__
        for name, module in model.named_modules()
        if name and not isinstance(module, lists) and next(module.parameters(), None) is not None
    }
    matched = set()
    for pattern in patterns:
        found = {
            n for n, kind in candidates.items() if any(fnmatchcase(x, pattern) for x in (n, kind))
        }
        if not found:
            hint = suggest(pattern, {*candidates, *candidates.values()})
            raise InputError(f"train.blocks: {pattern} matches no module with parameters; {hint}")
        matched |= found
    names: list[str] = []
    for name in candidates:  # A module comes right before those inside it.
        if name in matched and not (names and name.startswith(f"{names[-1]}.")):
            names.append(name)
    declare(model, replace(spec, blocks=names))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, which are the units of sharding, recomputing and compiling.

    They are those of `train.blocks` or of its split plan. Otherwise they are the members with
    parameters of the outermost `ModuleList`s and `Sequential`s.
    """
    spec = spec_of(model)
    if spec.blocks:
        return [model.get_submodule(name) for name in spec.blocks]
    if spec.plan and spec.is_chain:
        return list(dict.fromkeys(spec.plan.block_list(model)))
    if not isinstance(model, nn.ModuleList | nn.Sequential):
        nested = [block for child in model.children() for block in find_blocks(child)]
        return list(dict.fromkeys(nested))
    blocks = []
    for member in model.children():
        if isinstance(member, nn.ModuleList | nn.ModuleDict):  # They have no forward pass.
            blocks += find_blocks(member)
        elif next(member.parameters(), None) is not None:
            blocks.append(member)
    return blocks


def recompute_and_compile(blocks: list[nn.Module], setup: StrategyInputs, compiled: bool) -> None:
    """Applies activation checkpointing and `torch.compile` to each block, in place.

    Compiled one by one, equal blocks share one compilation, and collectives overlap with them.
    """
    if recomputed := setup.train.activation_checkpointing:
        recompute(blocks, selective=recomputed == "selective")
    for block in blocks if compiled else ():
        for module in _compilable_parts(block, setup.dtype):
            compile_module(module, setup.varying_shapes)


def recompute(blocks: list[nn.Module], selective: bool) -> None:
    """Applies activation checkpointing to each block, in place."""
    if not blocks:
        raise InputError(
            "train.activation_checkpointing needs a model that keeps its layers "
            "in an nn.ModuleList or nn.Sequential; or name them in train.blocks"
        )
    for block in blocks:
        # A script may train the same model twice, and a block must be wrapped only once.
        if "_uncheckpointed_forward" not in vars(block):
            # Both are methods, which a deep copy of the block binds to that copy.
            vars(block)["_uncheckpointed_forward"] = block.forward
            block.forward = types.MethodType(_checkpointed_forward(selective), block)


def _compilable_parts(block: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """The block, or its modules beside the experts: `grouped_mm` compiles only in bf16."""
    if dtype == torch.bfloat16 or not _has_experts(block):
        return [block]
    parts = [child for child in block.children() if not _has_experts(child)]
    return [part for part in parts if next(part.parameters(), None) is not None]


def _has_experts(module: nn.Module) -> bool:
    return any(map(routes_by_itself, module.modules()))


def compile_module(module: nn.Module, varying_shapes: bool) -> None:
    """Compiles `module` in place: for all shapes at once, if those are known to vary."""
    from torch._dynamo import config as dynamo

    module.compile(dynamic=varying_shapes or None)
    call: Any = module._compiled_call_impl
    if varying_shapes:  # Or sizes that happen to be equal in the first batch have to stay equal.
        call = torch.fx.experimental._config.patch(use_duck_shape=False)(call)  # type: ignore[attr-defined]
    # A recomputed block that sets a variable, as Hugging Face's `kernels` do, would run uncompiled.
    call = dynamo.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(call)
    if _has_experts(module):  # How many tokens each rank gets would end the graph.
        call = dynamo.patch(capture_scalar_outputs=True)(call)
    module._compiled_call_impl = call


def _checkpointed_forward(selective: bool) -> Callable[..., Any]:
    """A `forward` method that runs a block's original one under activation checkpointing."""

    # Not a partial: Dynamo would meet `checkpoint` as its first frame, and there it is turned off.
    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}
        # A compiled graph changes each buffer once by itself.
        if not torch.compiler.is_compiling() and (buffers := _changing_buffers(block)):
            options = {"context_fn": functools.partial(_contexts_with_buffers, buffers, selective)}
        return checkpoint(
            block._uncheckpointed_forward, *args, use_reentrant=False, **options, **kwargs
        )

    return forward


def _changing_buffers(block: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (module, name)
        for module in block.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and (name == SHARE or name not in module._non_persistent_buffers_set)
    ]


def _contexts_with_buffers(buffers: list[tuple[nn.Module, str]], selective: bool) -> Any:
    """The contexts of the forward pass and the recomputation, for a block that has buffers."""
    if not selective:
        return contextlib.nullcontext(), _WithEarlierBuffers(buffers, contextlib.nullcontext())
    forward_context, recompute_context = _selective_contexts()
    return forward_context, _WithEarlierBuffers(buffers, recompute_context)


class _WithEarlierBuffers:
    """A context that gives a recomputation copies of the buffers as the forward pass saw them."""

    def __init__(self, buffers: list[tuple[nn.Module, str]], inner: Any) -> None:
        self._before = [(module, name, getattr(module, name).clone()) for module, name in buffers]
        self._inner = inner
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        for module, name, value in self._before:
            self._undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value.clone())
        self._undo.enter_context(self._inner)

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


def _selective_contexts() -> Any:
    """Checkpointing contexts that save attention, collectives and every other matmul."""
    # Counted apart for the forward pass and the recomputation, by `is_recompute`.
    matmuls = {False: 0, True: 0}

    def policy(context: Any, operator: Any, *_: Any, **options: Any) -> CheckpointPolicy:
        to_host = str(operator) == "aten._to_copy.default" and str(options.get("device")) == "cpu"
        keep = is_attention(operator) or str(operator) in _NEVER_REPEATED or to_host
        if is_matmul(operator):
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def is_attention(operator: Any) -> bool:
    """Whether the ATen `operator` is one of the scaled dot-product attention kernels."""
    return str(operator).startswith(("aten._scaled_dot_product", "torch_attn._varlen_attn"))


def is_matmul(operator: Any) -> bool:
    """Whether the ATen `operator` is the matrix product of a linear layer."""
    return str(operator) in ("aten.mm.default", "aten.addmm.default", "aten._scaled_mm.default")
