"""Profiles any model by tracing one forward pass on tensors that hold no memory."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from trainer.models import CustomCall, call
from trainer.models.copies import meta_copy
from trainer.models.spec import ModelSpec, experts_of, spec_of
from trainer.models.splits import tensor_parallel_layers
from trainer.planning import fakes
from trainer.planning.profile import Activations, Part, Profile
from trainer.strategies.blocks import find_blocks, is_attention, is_matmul
from trainer.strategies.split import has_batch_norm
from trainer.utils.errors import InputError

# A large prime, so that a tensor's size tells whether it grows with the batch.
_BATCH = 1009


class _Trace(TorchDispatchMode):
    """Adds up the FLOPs and bytes of a forward pass by place: "before", a block, or "after"."""

    def __init__(self, blocks: list[nn.Module], samples: int, scale: float) -> None:
        """The pass has `samples`, and the bytes that it keeps are multiplied by `scale`."""
        super().__init__()
        self.samples = samples
        self.scale = scale
        self.place: Any = "before"
        self.sums: dict[Any, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.streams: list[float] = []
        self.largest = 0.0
        # Whether the pass is between a column-parallel and a row-parallel layer.
        self.in_tp_region = False
        self._saved: dict[Any, None] = {}
        for block in blocks:
            block.register_forward_pre_hook(self._enter)
            block.register_forward_hook(lambda *_: setattr(self, "place", "after"))

    def _enter(self, block: nn.Module, arguments: Any) -> None:
        self.place = block
        self.streams.append(self._bytes(arguments[:1]))

    def save(self, tensor: Tensor) -> Tensor:
        """Counts a tensor that autograd saves, once per storage and if it grows with the batch."""
        storage = tensor.untyped_storage()
        if storage not in self._saved and not storage.nbytes() % _BATCH:
            self._saved[storage] = None
            kept = self.scale * storage.nbytes() / self.samples
            self.sums[self.place]["tp" if self.in_tp_region else "kept"] += kept
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A task's own frozen model has real weights, and must not run on this many samples.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(
            one.is_meta or (type(one) is Tensor and self.samples in one.shape) for one in tensors
        ):
            args, kwargs = tree_map_only(Tensor, lambda one: one.to("meta"), (args, kwargs))
        result = func(*args, **kwargs or {})
        sums = self.sums[self.place]
        output_bytes = 0 if func.is_view else self._bytes(result)
        if is_attention(func):
            causal = 0.5 if any(argument is True for argument in args) else 1
            sums["attention"] += causal * 4 * args[0].numel() * args[1].shape[-2] / self.samples
            sums["selected"] += output_bytes
        elif count := flop_registry.get(func.overloadpacket):
            flops = count(*args, **kwargs or {}, out_val=result) / self.samples
            sums["matmul"] += flops
            sums["matmuls"] += is_matmul(func)
            # Selective checkpointing keeps every other matmul's result, and recomputes the rest.
            if is_matmul(func) and sums["matmuls"] % 2:
                sums["selected"] += output_bytes
            else:
                sums["redone"] += flops
        elif output_bytes:
            sums["traffic"] += 2.5 * (output_bytes + self._bytes(args))
        if isinstance(self.place, nn.Module):
            self.largest = max(self.largest, output_bytes)
        return result

    def _bytes(self, values: Any) -> float:
        """Returns the bytes per sample of those tensors in `values` that grow with the batch."""
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        total = sum(leaf.nbytes for leaf in tensors if not leaf.numel() % _BATCH)
        return self.scale * total / self.samples


def profile(model: nn.Module, example: Any, size: int, stream_size: int) -> Profile:
    """Traces on fake tensors, which run the kernels and casts that a GPU would."""
    dtype = torch.bfloat16 if size == 2 else torch.float32
    with fakes.faking(), torch.autocast("cpu", dtype, enabled=size == 2):
        fake, inputs = fakes.copy(model, example, _BATCH, dtype if stream_size == size else None)
        return _trace(fake, inputs, _BATCH, size / stream_size, scale=1)


def profile_on_meta(model: nn.Module, example: Any, size: int) -> Profile:
    """Traces in fp32 on the meta device. That is rougher, and quick enough for every start."""
    meta_model, inputs = meta_copy(model, example)
    samples = 2 * _BATCH  # Mixup refuses an odd number.
    inputs = tree_map_only(Tensor, lambda t: t.new_empty(samples, *t.shape[1:]), inputs)
    return _trace(meta_model, inputs, samples, 1, scale=size / 4)


def _trace(fake: nn.Module, inputs: Any, samples: int, narrowing: float, scale: float) -> Profile:
    """Runs a forward pass of `fake`, and turns what it counts into a profile.

    `narrowing` is the size of a number in a matmul over that in the residual stream.
    """
    blocks = find_blocks(fake)
    # A task that calls the model itself leaves no way to split it.
    spec = ModelSpec() if isinstance(inputs, CustomCall) else spec_of(fake)
    plan = spec.plan
    trace = _Trace(blocks, samples, scale)
    tp_layers = _tp_layers(fake) if plan else {}
    for layer, dim in tp_layers.items():
        layer.register_forward_hook(lambda *_, dim=dim: setattr(trace, "in_tp_region", dim == 0))
    with trace, torch.autograd.graph.saved_tensors_hooks(trace.save, lambda tensor: tensor):
        outputs = fakes.run(call, fake, inputs)

    def weights(modules: Any) -> int:
        return sum(p.numel() for p in nn.ModuleList(modules).parameters())

    def part(places: list[Any], held: float, tp_weights: float) -> Part:
        sums: Any = sum((Counter(trace.sums[place]) for place in places), Counter())
        mean = defaultdict(float, {key: total / len(places) for key, total in sums.items()})
        # Of what lies outside the split layers, the column layers' inputs are whole on each rank.
        replicated = min(mean["kept"], 2 * stream * narrowing) if tp_layers else 0
        return Part(
            weights=held,
            tp_weights=tp_weights,
            matmul=mean["matmul"],
            attention=mean["attention"],
            traffic=mean["traffic"],
            fused_traffic=mean["traffic"] / 3,
            kept=Activations(mean["tp"], mean["kept"] - replicated, replicated),
            selected=Activations(mean["selected"]),
            redone=mean["redone"],
        )

    def weights_named(*names: str | None) -> int:
        return weights([fake.get_submodule(name) for name in names if name])

    total = weights([fake])
    count = max(1, len(blocks))
    stream = sum(trace.streams) / max(1, len(trace.streams))
    outside = total - weights(blocks)
    after = weights_named(*plan.after) if plan else 0
    tied = max(0, weights_named(*plan.before) + after - outside) if plan else 0
    split_weights = sum(layer.weight.numel() for layer in tp_layers)
    mean_block = part(blocks, weights(blocks) / count, split_weights / count)
    kept = [trace.sums[block]["tp"] + trace.sums[block]["kept"] for block in blocks]
    largest_block = max((weights([block]) for block in blocks), default=0)
    trainable = sum(p.numel() for p in fake.parameters() if p.requires_grad)
    first = tree_leaves(inputs)[0]
    logits = tree_leaves(outputs)[0]
    tokens = first.shape[1] if first.ndim == 2 and not first.is_floating_point() else None
    return Profile(
        before=part(
            ["before"], outside + tied - after, weights_named(plan.embedding if plan else None)
        ),
        block=replace(mean_block, expert_weights=weights(experts_of(fake)) / count),
        blocks=len(blocks),
        after=part(["after"], after, weights_named(plan.head if plan else None)),
        stream=stream,
        scratch=2 * trace.largest,
        kept_skew=max(kept, default=0) * count / max(1, sum(kept)),
        weight_skew=largest_block / max(1, mean_block.weights),
        tied=tied,
        trainable_share=trainable / max(1, total),
        tokens=tokens,
        outputs=logits.numel() / samples if isinstance(logits, Tensor) else 0,
        vocabulary=logits.shape[-1] if spec.returns_head else None,
        sequence_parallel=bool(plan and plan.sequence_parallel),
        castable=not has_batch_norm(fake),
        active_experts=spec_of(fake).active_experts,
    )


def _tp_layers(model: nn.Module) -> dict[Any, int]:
    """Maps each layer that tensor parallelism splits to the split dimension of its weight."""
    try:
        return {cut.block.get_submodule(cut.name): cut.dim for cut in tensor_parallel_layers(model)}
    except InputError:  # It does not support tensor parallelism.
        return {}
