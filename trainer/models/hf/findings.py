"""Finds out by a probe in which ways a causal model can be run without changing its result."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema.model import HFModelConfig
from trainer.models import stages
from trainer.models.hf import attention, probe
from trainer.models.plan import LibraryPlan
from trainer.models.spec import ModelSpec
from trainer.utils.errors import brief


def complete(model: Any, config: HFModelConfig, spec: ModelSpec) -> None:
    """Turns on in `spec` what the model is seen to allow, and gives the reasons for the rest."""
    tokens = probe.tokens(model)
    with probe.standing_in(model, spec):
        try:
            with _recording(model) as calls:
                expected = probe.logits(model, tokens)
        except Exception as error:  # Its kernels may need a GPU. It can still train unsplit.
            reason = f"it could not be tried on a CPU ({brief(error)})"
            spec.obstacles = dict.fromkeys(("pp", "cp"), reason) | spec.obstacles
            return
        starts = expected[:, : probe.COMMON]
        if (starts[0] - starts[1]).abs().max() > 1e-3 * expected.std():
            spec.refusal = spec.refusal or (
                f"model.path={config.path} is not causal: a position sees the tokens after it, "
                "and so its own answer. Use a decoder, or turn its bidirectional attention off in "
                "model.options"
            )
        spec.returns_head = [calls.get(spec.head or "")] == [[id(expected)]]
        attention.allow_boundaries(model, config.context, spec, expected)
        if isinstance(plan := spec.plan, LibraryPlan):
            plan = _with_ends(model, plan, calls)
            if reason := _why_no_stages(model, plan, spec, expected):
                spec.obstacles["pp"] = reason
            may_split = spec.takes_boundaries and not (reason or config.lora_dropout)
            # Under LoRA's dropout, all ranks have to draw the same for a column's adapter.
            by_position = may_split and _splits_by_position(model, plan, expected)
            spec.plan = replace(_with_vocabulary(model, plan, spec), sequence_parallel=by_position)


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[dict[str, list[int]]]:
    """Notes the modules that return, in order, with their outputs' `id` or number of entries."""
    calls: dict[str, list[int]] = {}
    kept = []
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, _: Any, output: Any) -> None:
        kept.append(output)
        mark = -len(output) if isinstance(output, tuple | list) else id(output)
        calls.setdefault(names[module], []).append(mark)

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        yield calls
    if isinstance(kept[-1], Tensor) and kept[-1]._version:  # It was changed after the head.
        calls.clear()


def _with_ends(model: nn.Module, plan: LibraryPlan, calls: dict[str, list[int]]) -> LibraryPlan:
    """Names the modules around the blocks. One that text does not reach counts as before them."""
    order = list(calls)
    first = f"{plan.blocks}.0"
    earlier = order[: order.index(first)] if first in calls else order
    around = []
    parts = plan.blocks.split(".")
    for depth, part in enumerate(parts):
        path = ".".join(parts[:depth])
        children = model.get_submodule(path).named_children()
        around += [f"{path}.{name}".lstrip(".") for name, _ in children if name != part]
    stateful = [name for name in around if model.get_submodule(name).state_dict()]
    return replace(
        plan,
        before=[name for name in stateful if name in earlier or name not in calls],
        after=[name for name in order if name in stateful and name not in earlier],
        everywhere=[name for name in around if name not in stateful],
        block_outputs=max(0, -calls.get(first, [0])[0]),
    )


def _why_no_stages(model: Any, plan: LibraryPlan, spec: ModelSpec, expected: Tensor) -> str | None:
    """Why it cannot be a pipeline, as one with a stage for each block shows."""
    if spec.has_penalty:
        return "its balance loss needs all layers at once (model.options.output_router_logits)"
    if spec.layerdrop:
        return f"it skips layers at random ({spec.layerdrop})"
    placed = nn.ModuleList([*plan.chain(model), *map(model.get_submodule, plan.everywhere)])
    held = set(placed.modules())
    for path, module in model.named_modules():
        tensors = (module._parameters | module._buffers).items()
        if module not in held and (own := [name for name, one in tensors if one is not None]):
            return f"{path}.{own[0]} belongs to no stage"
    reason = "its blocks depend on more than the output of the block before"
    x = None
    try:
        for number in range(len(plan.block_list(model))):
            stage = stages.Stage(model, plan, range(number, number + 1)).eval()
            stage.received = x
            x = probe.logits(stage, probe.tokens(model))
    except Exception as error:
        return f"{reason} ({brief(error)})"
    return None if x is not None and probe.agree(x, expected) else reason


def _splits_by_position(model: Any, plan: LibraryPlan, expected: Tensor) -> bool:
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


def _with_vocabulary(model: Any, plan: LibraryPlan, spec: ModelSpec) -> LibraryPlan:
    """Has the embedding and the head cut by vocabulary, where they are plain."""
    embedding = model.get_input_embeddings()
    name = next((name for name in plan.before if model.get_submodule(name) is embedding), None)
    # DTensor would take the padding row's number for that of a row of its own shard.
    is_plain = name and type(embedding) is nn.Embedding and embedding.padding_idx is None
    is_tied = bool(model.all_tied_weights_keys)
    if not spec.returns_head or type(model.get_output_embeddings()) is not nn.Linear:
        return plan
    if is_plain and not spec.decoder:
        return replace(plan, embedding=name, head=spec.head)
    return plan if is_tied else replace(plan, head=spec.head)
