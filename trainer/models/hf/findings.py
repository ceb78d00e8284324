"""Finds out by a probe in which ways a causal model can be run without changing its result."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema.model import HFModelConfig
from trainer.models import stages, without_penalty
from trainer.models.hf import attention, probe, tensor_check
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
            untried = f"it could not be tried on a CPU ({brief(error)})"
            spec.obstacles = dict.fromkeys(("tp", "pp", "cp"), untried) | spec.obstacles
            return
        starts = expected[:, : probe.COMMON]
        if (starts[0] - starts[1]).abs().max() > 1e-3 * expected.std():
            spec.refusal = spec.refusal or (
                f"model.path={config.path} is not causal: a position sees the tokens after it, "
                "and so its own answer. Use a decoder, or turn its bidirectional attention off in "
                "model.options"
            )
        spec.returns_head = _returns_head(model, calls.get(spec.head or "", []))
        attention.allow_boundaries(model, config.context, spec, expected)
        if not isinstance(spec.plan, LibraryPlan):
            return
        inside = model.get_submodule(spec.plan.blocks).named_modules(prefix=spec.plan.blocks)
        spec.uncalled = frozenset(n for n, m in inside if type(m) is nn.Linear and n not in calls)
        plan = _with_ends(model, spec.plan, calls)
        if reason := _why_no_stages(model, plan, spec, expected):
            spec.obstacles["pp"] = reason
        try:
            plan = tensor_check.verified(model, plan)
        except Exception as error:
            spec.obstacles["tp"] = f"its plan in transformers is wrong ({brief(error)})"
        # Under LoRA's dropout, all ranks have to draw the same for a column's adapter.
        may_split = spec.takes_boundaries and not (reason or config.lora_dropout)
        by_position = may_split and tensor_check.splits_by_position(model, plan, expected)
        spec.plan = replace(_with_vocabulary(model, plan, spec), sequence_parallel=by_position)


def _returns_head(model: Any, calls: list[int]) -> bool:
    """Whether the head runs once, and the model returns untouched whatever that gives."""
    if len(calls) != 1:
        return False
    penalties = set()
    for value in (0.5, 2.0):
        loss = torch.tensor(value)
        with model.get_output_embeddings().register_forward_hook(lambda *_, loss=loss: loss):
            try:
                result, penalty = without_penalty(model(probe.tokens(model)))
            except (RuntimeError, IndexError):  # It has taken the scalar for logits.
                return False
        if result is not loss or loss.item() != value:
            return False
        if penalty is None:
            return True
        penalties.add(penalty.item())
    return len(penalties) == 1  # A z-loss needs the logits.


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[dict[str, list[int]]]:
    """Notes the modules in the order in which they return, with the length of each tuple, or 0."""
    calls: dict[str, list[int]] = {}
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, _: Any, output: Any) -> None:
        length = len(output) if isinstance(output, tuple | list) else 0
        calls.setdefault(names[module], []).append(length)

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        yield calls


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
        block_outputs=calls.get(first, [0])[0],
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
