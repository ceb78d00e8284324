"""Tensor parallelism on DTensor, with sequence and loss parallelism."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainer.models.plan import SplitPlan, submodule
from trainer.models.splits import (
    has_adapter,
    parameter_uses,
    per_head_parameters,
    tensor_parallel_layers,
)
from trainer.utils.errors import InputError, require_divisor
from trainer.utils.seeds import derive_seed, seed_all


def parallelise(model: nn.Module, plan: SplitPlan, mesh: DeviceMesh, loss_parallel: bool) -> None:
    """Shards the plan's linear layers, embedding and head over `mesh`, in place."""
    # Every rank has built the same weights, so none needs to be sent its part.
    apply = functools.partial(parallelize_module, device_mesh=mesh, src_data_rank=None)
    activation_layout = Shard(1) if plan.sequence_parallel else Replicate()
    hooked_parents = set()
    for block, name, dim, parent in list(tensor_parallel_layers(model)):
        style: Any = RowwiseParallel(output_layouts=activation_layout)
        if dim == 0:
            style = ColwiseParallel(
                input_layouts=activation_layout if parent is block else Replicate()
            )
        # The parent gathers its input once for all its column layers. That way its own code also
        # sees whole sequences.
        if dim == 0 and parent is not block and parent not in hooked_parents:
            parent.register_forward_pre_hook(
                functools.partial(_gather_input, mesh, activation_layout), with_kwargs=True
            )
            hooked_parents.add(parent)
        apply(block.get_submodule(name), parallelize_plan=style)
    for layer in adapted_columns(model, plan):
        for dropout in layer.lora_dropout.values():
            dropout.register_forward_pre_hook(lambda _, args: (args[0].to_local(),))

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
    nested = [name for name in plan.columns if "." in name]
    layers = (submodule(block, name) for block in plan.block_list(model) for name in nested)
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
    def gathered(x: Tensor) -> DTensor:
        return DTensor.from_local(x, mesh, [layout]).redistribute(mesh, [Replicate()])

    if args:
        return (gathered(args[0]), *args[1:]), kwargs
    return args, kwargs | {
        "hidden_states": gathered(kwargs["hidden_states"])
    }  # As in transformers.


def split_sequences(layers: list[nn.Module], blocks: list[nn.Module], mesh: DeviceMesh) -> None:
    """Adds sequence parallelism to one stage's `layers`, in place.

    The sequence is sharded before the model's first block, and gathered after its last.
    """
    if blocks[0] in layers:
        layers.insert(layers.index(blocks[0]), _Redistribute(mesh, Replicate(), Shard(1)))
    if blocks[-1] in layers:
        layers.insert(layers.index(blocks[-1]) + 1, _Redistribute(mesh, Shard(1), Replicate()))
    # Dropout must differ between parts of a sequence, and agree where ranks hold the whole.
    block_indices = [index for index, layer in enumerate(layers) if layer in blocks]
    rank = mesh.get_local_rank()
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
