"""Tries a shipped plan for tensor parallelism on the probe, since some are wrong or incomplete."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models import stages
from trainer.models.hf import probe
from trainer.models.plan import LibraryPlan


def verified(model: Any, plan: LibraryPlan) -> LibraryPlan:
    """The plan, with all that belongs in `per_head`. It raises if the plan is wrong."""
    columns, rows = (_cut_layers(model, plan, names) for names in (plan.columns, plan.rows))
    sizes = [len(layer.weight) for layer in columns]
    most = math.gcd(plan.heads or 0, *sizes)
    if not (ranks := next((n for n in range(2, most + 1) if not most % n), None)):
        return replace(plan, tried=True)
    inputs: dict[nn.Module, Tensor] = {}
    ends = set()

    def keep(layer: nn.Module, args: tuple) -> None:
        inputs[layer] = args[0]

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in (*columns, *_cut_layers(model, plan, plan.latent)):
            hooks.enter_context(
                layer.register_forward_hook(lambda *call: ends.add(call[2].grad_fn))
            )
        for layer in rows:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        probe.logits(model, probe.tokens(model))
    _run_as_first_rank(model, plan, ranks, columns, inputs)
    per_head = set(plan.per_head)
    for block in plan.block_list(model):
        names: dict[Tensor, str] = {weight: name for name, weight in block.named_parameters()}
        for layer in filter(inputs.__contains__, block.modules()):
            found = {names.get(weight) for weight in _weights_behind(inputs[layer], ends)}
            for name in found - {*plan.sliced}:
                owner = block.get_submodule(path := (name or "").rpartition(".")[0])
                if not name or [*owner.children()] or isinstance(owner, nn.Linear):
                    raise ValueError("a row layer's input comes in part from layers that are whole")
                per_head.add(path)
    return replace(plan, per_head=sorted(per_head), tried=True)


def _cut_layers(model: nn.Module, plan: LibraryPlan, names: Any) -> list[Any]:
    """The layers of these `names` in all blocks, but for those that take and give whole tensors."""
    names = [name for name in names if name not in plan.gathered]
    blocks = plan.block_list(model)
    return [block.get_submodule(name) for block in blocks for name in plan.names_in(block, names)]


def _weights_behind(x: Tensor, ends: set[Any]) -> set[Tensor]:
    """The weights that `x` depends on, other than through the autograd nodes `ends`."""
    seen: set[Any] = {None, *ends}
    waiting: list[Any] = [x.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _run_as_first_rank(
    model: Any, plan: LibraryPlan, ranks: int, columns: list[nn.Module], inputs: dict[Any, Tensor]
) -> None:
    """With one rank's part of each column, each row layer has to get that part of its `inputs`."""

    def own_part(*call: Any) -> Tensor:
        return call[2].chunk(ranks, -1)[0].contiguous()

    def compare(layer: nn.Module, args: tuple) -> tuple:
        whole = inputs[layer].detach()
        if not probe.agree(args[0], whole.chunk(ranks, -1)[0]):
            raise ValueError("what lies between a column and a row layer needs the other heads too")
        return (whole,)

    with contextlib.ExitStack() as undo:
        for layer in columns:
            undo.enter_context(layer.register_forward_hook(own_part))
        for layer in inputs:
            undo.enter_context(layer.register_forward_pre_hook(compare))
        for block in plan.block_list(model):
            for path, _, name in (one.rpartition(".") for one in plan.names_in(block, plan.sliced)):
                weights: Any = block.get_submodule(path)._parameters
                undo.callback(weights.update, dict(weights))
                weights[name] = weights[name].chunk(ranks)[0]
        probe.logits(model, probe.tokens(model))


def splits_by_position(model: Any, plan: LibraryPlan, expected: Tensor) -> bool:
    """Whether its blocks work on a part of the sequence, if their cut layers get the whole."""
    blocks = plan.block_list(model)
    regions = {
        block.get_submodule(name.rpartition(".")[0]): plan.takes_one_input(block, name)
        and name.count(".") == 1
        for block in blocks
        for name in plan.names_in(block, [*plan.columns, *plan.rows])
    }
    if not regions or not all(regions.values()):
        return False

    def shard(x: Tensor) -> Tensor:
        return x[:, : probe.COMMON]

    def gather(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, probe.LENGTH - probe.COMMON))

    with contextlib.ExitStack() as hooks:
        changes = [(blocks[0], shard, None), (blocks[-1], None, gather)]
        for module, before, after in (*changes, *((one, gather, shard) for one in regions)):
            hooks.enter_context(_changing(module, before, after))
        try:
            return probe.agree(shard(probe.logits(model, probe.tokens(model))), shard(expected))
        except RuntimeError:  # It has met a tensor that has all positions.
            return False


@contextlib.contextmanager
def _changing(module: nn.Module, before: Any, after: Any) -> Iterator[None]:
    """Applies these functions to the hidden states that enter and leave `module`."""

    def enter(_: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        x = stages.hidden_states(args, kwargs)
        return before and stages.with_hidden_states(args, kwargs, before(x))

    def leave(_: Any, __: Any, outputs: Any) -> Any:
        return after and stages.map_hidden_states(after, outputs)

    entering = module.register_forward_pre_hook(enter, with_kwargs=True)
    with entering, module.register_forward_hook(leave):
        yield
