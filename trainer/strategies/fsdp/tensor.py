"""Tensor parallelism on DTensor, with sequence and loss parallelism."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainer.models.plan import LibraryPlan, SplitPlan, submodule
from trainer.models.spec import spec_of
from trainer.models.splits import (
    has_adapter,
    parameter_uses,
    per_head_parameters,
    tensor_parallel_layers,
)
from trainer.models.stages import Stage, hidden_states, with_hidden_states
from trainer.strategies import StrategyInputs
from trainer.utils.errors import InputError, require_divisor
from trainer.utils.seeds import derive_seed, seed_all


def parallelise(model: nn.Module, plan: SplitPlan, mesh: DeviceMesh, loss_parallel: bool) -> None:
    """Shards the plan's linear layers, embedding and head over `mesh`, in place."""
    # Every rank has built the same weights, so none needs to be sent its part.
    apply = functools.partial(parallelize_module, device_mesh=mesh, src_data_rank=None)
    activation_layout = Shard(1) if plan.sequence_parallel else Replicate()
    hooked_parents = set()
    for block, name, dim, planned in list(tensor_parallel_layers(model)):
        parent = block.get_submodule(planned.rpartition(".")[0])
        style: Any = RowwiseParallel(output_layouts=activation_layout)
        if planned in getattr(plan, "gathered", ()):
            style = (RowwiseParallel if dim else ColwiseParallel)(
                input_layouts=Replicate(), output_layouts=Replicate()
            )
        elif dim == 0:
            style = ColwiseParallel(
                input_layouts=activation_layout if parent is block else Replicate()
            )
        # The parent gathers its input once for all its column layers. That way its own code also
        # sees whole sequences.
        if dim == 0 and parent not in hooked_parents and plan.takes_one_input(block, planned):
            parent.register_forward_pre_hook(
                functools.partial(_gather_input, mesh, activation_layout), with_kwargs=True
            )
            hooked_parents.add(parent)
        apply(block.get_submodule(name), parallelize_plan=style)
        if dim and planned.count(".") > 1:  # The module around may add to it in place.
            block.get_submodule(name).register_forward_hook(lambda *call: call[2].clone())
    for layer in adapted_columns(model, plan):
        for dropout in layer.lora_dropout.values():
            dropout.register_forward_pre_hook(lambda _, args: (args[0].to_local(),))
    if isinstance(plan, LibraryPlan):
        _share_among_heads(model, plan, mesh)

    embedding: Any = plan.embedding and submodule(model, plan.embedding, nn.Embedding)
    head: Any = plan.head and submodule(model, plan.head, nn.Linear)
    tied = bool(embedding and head) and embedding.weight is head.weight
    uses = parameter_uses(model)
    allowed_uses = 2 if tied else 1
    if any(uses[layer.weight] > allowed_uses for layer in (embedding, head) if layer):
        raise InputError("split_plan: a tied embedding and head must both be named, or neither")
    if embedding:
        apply(embedding, parallelize_plan=RowwiseParallel(input_layouts=Replicate()))
    if head:
        logits = Shard(-1) if loss_parallel else Replicate()
        style = ColwiseParallel(output_layouts=logits, use_local_output=not loss_parallel)
        apply(head, parallelize_plan=style)
    if tied:  # parallelize_module has silently given each its own copy.
        head.weight = embedding.weight


def _share_among_heads(model: nn.Module, plan: LibraryPlan, mesh: DeviceMesh) -> None:
    """Hooks what stays whole in an attention whose heads are cut."""

    def sum_gradient(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        own, rope = output.split([output.shape[-1] - plan.rope_size, plan.rope_size], dim=-1)
        rope = DTensor.from_local(rope, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return torch.cat([own, rope], dim=-1)

    def show_slice(name: str, module: Any, _: Any) -> None:
        vars(module)[name] = module._parameters[name].chunk(mesh.size())[mesh.get_local_rank()]

    def hide_slice(name: str, module: nn.Module, *_: Any) -> None:
        vars(module).pop(name, None)

    for block in plan.block_list(model):
        for name in plan.names_in(block, plan.latent):
            block.get_submodule(name).register_forward_hook(sum_gradient)
        for path, _, name in (one.rpartition(".") for one in plan.names_in(block, plan.sliced)):
            owner = block.get_submodule(path)
            owner.register_forward_pre_hook(functools.partial(show_slice, name))
            owner.register_forward_hook(functools.partial(hide_slice, name), always_call=True)


def plan_for(setup: StrategyInputs) -> SplitPlan | None:
    """The model's plan. One from `transformers` splits by position only where this run can."""
    spec = spec_of(setup.model)
    tokens = setup.example
    fits = isinstance(tokens, Tensor) and (
        setup.varying_shapes or not tokens.shape[-1] % setup.dims.tp
    )
    if not spec.plan or spec.is_chain or (fits and not setup.task.calls_the_model):
        return spec.plan
    return replace(spec.plan, sequence_parallel=False)


def overlap_with_matmuls(mesh: DeviceMesh) -> None:
    """Has Inductor fuse each all-gather and reduce-scatter with its matmul, as async TP."""
    import torch._inductor.config
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    with warnings.catch_warnings():
        # It is deprecated, and Inductor still skips the groups that it has not been called for.
        warnings.simplefilter("ignore", FutureWarning)
        enable_symm_mem_for_group(mesh.get_group().group_name)
    torch._inductor.config._micro_pipeline_tp = True


def adapted_columns(model: nn.Module, plan: SplitPlan) -> list[Any]:
    """The column layers with LoRA whose input is gathered for them.

    The first half of such an adapter is computed whole on every rank, and so is its gradient.
    """
    layers = (
        submodule(block, name)
        for block in plan.block_list(model)
        for name in plan.names_in(block, plan.columns)
        if plan.takes_one_input(block, name)
    )
    return list(filter(has_adapter, layers))


def partial_gradients(model: nn.Module, plan: SplitPlan) -> set[nn.Parameter]:
    """The parameters that, unless they are cut, see only some heads or positions on each rank."""
    if not plan.sequence_parallel:
        return set(per_head_parameters(model))
    whole = {p for layer in adapted_columns(model, plan) for p in layer.lora_A.parameters()}
    return {p for block in plan.block_list(model) for p in block.parameters()} - whole


def _gather_input(
    mesh: DeviceMesh, layout: Any, module: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    x = DTensor.from_local(hidden_states(args, kwargs), mesh, [layout])
    return with_hidden_states(args, kwargs, x.redistribute(mesh, [Replicate()]))


def split_sequences(layers: list[nn.Module], blocks: list[nn.Module], mesh: DeviceMesh) -> None:
    """Adds sequence parallelism to one stage's `layers`, in place.

    The sequence is sharded before the model's first block, and gathered after its last.
    """
    rank = mesh.get_local_rank()
    if isinstance(stage := layers[0], Stage):
        stage.entry.extend([_Redistribute(mesh, Replicate(), Shard(1))] * stage.is_first)
        stage.entry.append(_Reseed(rank))
        stage.exit.append(_Reseed(-rank))
        stage.exit.extend([_Redistribute(mesh, Shard(1), Replicate())] * stage.is_last)
        return
    if blocks[0] in layers:
        layers.insert(layers.index(blocks[0]), _Redistribute(mesh, Replicate(), Shard(1)))
    if blocks[-1] in layers:
        layers.insert(layers.index(blocks[-1]) + 1, _Redistribute(mesh, Shard(1), Replicate()))
    # Dropout must differ between parts of a sequence, and agree where ranks hold the whole.
    block_indices = [index for index, layer in enumerate(layers) if layer in blocks]
    layers.insert(block_indices[-1] + 1, _Reseed(-rank))
    layers.insert(block_indices[0], _Reseed(rank))


class _Redistribute(nn.Module):
    """Redistributes its input over `mesh`, from the placement `source` to `target`."""

    def __init__(self, mesh: DeviceMesh, source: Any, target: Any) -> None:
        super().__init__()
        self.mesh = mesh
        self.source = source
        self.target = target

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns this rank's local tensor."""
        if self.target.is_shard():
            require_divisor("strategy.tp", self.mesh.size(), "the sequence's length", x.shape[1])
        whole = DTensor.from_local(x, self.mesh, [self.source])
        return whole.redistribute(self.mesh, [self.target]).to_local()


class _Reseed(nn.Module):
    """Shifts the random seed by a fixed amount, plus a stride for each of `ranks`.

    A later `_Reseed(-ranks)` gives all ranks the same seed again.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.shift = derive_seed(0, "reseed") + ranks * derive_seed(0, "tensor rank")

    def forward(self, x: Tensor) -> Tensor:
        """Reseeds, and returns `x` unchanged."""
        seed_all((torch.initial_seed() + self.shift) % 2**63, x.device)
        return x
