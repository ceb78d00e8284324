"""Checks before training that try a user's model and loss on a copy, with a few real samples."""

import copy
import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.config.schema import Config
from trainer.data import Source
from trainer.data.batching.collate import PROBE_BATCH_SIZE
from trainer.distributed import devices
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.models import call, initial, weight_use, without_penalty
from trainer.models.meta_copy import meta_copy
from trainer.models.spec import spec_of
from trainer.models.weight_use import WeightUse
from trainer.strategies.blocks import find_blocks
from trainer.tasks.task import REMEDY_FOR_A_MEAN
from trainer.training.setup.components import Components
from trainer.utils.errors import InputError
from trainer.utils.seeds import seed_all

log = logging.getLogger(__name__)

# A larger model is not copied. The FLOPs are those of training on one sample, and are a limit
# only on a CPU.
_MAX_PARAMETERS = 5e8
_MAX_FLOPS = 3e11
_SAMPLES = 8
_TOLERANCE = 2e-3


def require_room_for_batch(samples: int, example: Any, dims: ParallelDims, world: World) -> None:
    """Refuses a global batch whose inputs no host can hold. All ranks call it together."""
    inputs = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    needed = sum(leaf.nbytes for leaf in inputs) / PROBE_BATCH_SIZE * samples / dims.dp
    available = devices.host_memory() // world.local_size
    with world.sync_errors():
        if needed > available:
            raise InputError(
                f"train.global_batch={samples} gives each rank {needed / 2**30:,.0f} GiB of "
                f"samples a step, and it has {available / 2**30:,.0f}; "
                "the batch is counted in samples"
            )


def observe_weights(config: Config, components: Components) -> WeightUse:
    """How a user's model treats its weights, as far as a few forward passes show."""
    model = components.model
    users_code = spec_of(model).users_code or components.task.calls_the_model
    if not users_code or config.strategy.name == "ddp":
        return WeightUse()
    names = {module: name for name, module in model.named_modules()}
    blocks = [names[block] for block in find_blocks(model)]
    try:
        copy_on_meta, inputs = meta_copy(model, components.example)
        return weight_use.observe(copy_on_meta, blocks, [inputs])
    except Exception as error:  # It needs real numbers, most likely to branch on them.
        log.info("the model does not run on the meta device (%r)", error)
    try:
        if _is_small(model):
            batches = (
                components.task.model_inputs(*_samples(components.data.train, first, 2))
                for first in range(0, 12, 2)
            )
            return weight_use.observe(_copy_on_cpu(model, config.train.seed), blocks, batches)
    except Exception as error:  # Users' models may do anything, such as run on CUDA alone.
        log.info("the model does not run on the CPU (%r)", error)
    return WeightUse(unknown=True)


def check_loss(
    config: Config, world: World, components: Components, flops: float | None, unsplit: bool
) -> None:
    """Refuses a loss that is a mean, and one that couples samples unless batches are `unsplit`.

    All ranks call it together, since a loss may have collectives of its own.
    """
    task = components.task
    model = components.model
    if task.whole_batch or (task.is_default and not spec_of(model).users_code):
        return
    slow = world.device.type == "cpu" and flops and flops > _MAX_FLOPS
    # Batch norm without running statistics couples samples even in evaluation, which is allowed.
    batch_statistics = any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None
        for module in model.modules()
    )
    ratio = None
    if _is_small(model) and not slow and not batch_statistics:
        trust_the_loss(components, True)
        with world.sync_errors():
            ratio = _full_to_halves_loss_ratio(config, components, world.device)
    ratio = world.broadcast_object(ratio)
    trust_the_loss(components, ratio is not None)
    if ratio is None or math.isclose(ratio, 1, abs_tol=_TOLERANCE):
        return
    if task.is_mean and math.isclose(ratio, 2, abs_tol=2 * _TOLERANCE):
        raise InputError("the task's reduction is mean, and its loss is a sum; remove reduction")
    if 0.4 < ratio < 0.9 and not task.is_mean:
        raise InputError(
            f"the loss is a mean, or has one in it: twice the batch gives {2 * ratio:.2f} times "
            "the loss. Return the sum, also from the model if that computes it, and Pitstop "
            f"divides it by the number of targets on all ranks; {REMEDY_FOR_A_MEAN}"
        )
    if not unsplit:
        raise InputError(
            f"the loss couples the samples of a batch: the whole gives {ratio:.3f} times what its "
            "halves do, so micro-batches or ranks would change it. Train on one rank, with "
            f"train.micro_batch={config.train.largest_batch}, or add task.whole_batch=true. "
            "If it is a mean, its count has to be what it divides by"
        )


def trust_the_loss(components: Components, trusted: bool) -> None:
    """Sets whether a user's loss may couple the samples of a batch.

    A loss that is not trusted is refused in its first step if it seems to couple samples.
    """
    components.task.may_couple = trusted


@torch.no_grad()
def _full_to_halves_loss_ratio(
    config: Config, components: Components, device: torch.device
) -> float | None:
    """The loss of some samples over the sum for their two halves. None if that cannot be told."""

    def loss(batch: Any, seed: int = 0) -> float:
        seed_all(seed, device)
        inputs, targets = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
        task = components.task
        outputs, _ = without_penalty(call(model, task.model_inputs(inputs, targets)))
        return float(task.losses(outputs, targets, task.count(batch[1])).total)

    source = components.data.train
    half = _SAMPLES // 2
    try:
        model = _copy_on_cpu(components.model, config.train.seed).to(device).eval()
        batch = _samples(source, 0, _SAMPLES)
        whole = loss(batch)
        if not whole or not math.isclose(whole, loss(batch, seed=1), rel_tol=_TOLERANCE / 4):
            return None  # It draws random numbers, or is not finite.
        ratios = [whole / sum(loss(_samples(source, first, half)) for first in (0, half))]
    except InputError:
        raise
    except Exception as error:  # Users' models may do anything, such as not evaluate.
        log.info("the loss could not be tried before training (%r)", error)
        return None
    # `collate` may pad or mix samples. That is no fault of the loss, so also try
    # the two halves of the collated batch.
    try:
        halves = (tree_map_only(Tensor, lambda t, n=n: t.chunk(2)[n], batch) for n in (0, 1))  # type: ignore[misc]
        ratios.append(whole / sum(map(loss, halves)))
    except Exception as error:  # Its tensors do not have one row for each sample.
        log.info("the trial batch cannot be cut (%r)", error)
    best = min(ratios, key=lambda ratio: abs(ratio - 1))
    return best if math.isfinite(best) else None


def require_trainable(config: Config, world: World, components: Components) -> None:
    """Refuses a model whose spec says so, or that sees later tokens though it passes for causal.

    All ranks call it together.
    """
    model = components.model
    spec = spec_of(model)
    if spec.refusal:
        raise InputError(spec.refusal)
    if not spec.causal or spec.plan or spec.users_code:
        return
    with world.sync_errors():
        if world.rank == 0 and _is_small(model) and _attends_to_later_tokens(config, components):
            raise InputError(
                f"model.path={vars(config.model)['path']} is not causal: a position sees the "
                "tokens after it, and so its own answer. Use a decoder, or turn its "
                "bidirectional attention off in model.options"
            )


def _attends_to_later_tokens(config: Config, components: Components) -> bool:
    """Whether the first position's logits have a gradient for a later token's embedding."""
    model: Any = _copy_on_cpu(components.model, config.train.seed).eval()
    embedded = []

    def keep(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = components.inputs[:1, :16]
    try:
        model.get_input_embeddings().register_forward_hook(keep)
        logits = without_penalty(model(tokens))[0]
        (gradient,) = torch.autograd.grad(logits[0, 0].square().sum(), embedded[0])
    except Exception as error:  # Its kernels may need a GPU.
        log.info("could not try whether the model is causal (%r)", error)
        return False
    time_dim = 1 if gradient.shape[0] == 1 else 0
    return gradient.ndim == 3 and bool(gradient.transpose(0, time_dim)[1:].nan_to_num().any())


def _is_small(model: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) <= _MAX_PARAMETERS


def _copy_on_cpu(model: nn.Module, seed: int) -> nn.Module:
    """A model with values, on the CPU. It shares no memory, as `eval()` may change weights."""
    cpu_copy = copy.deepcopy(model)
    initial.materialise(cpu_copy, seed, torch.device("cpu"))
    return cpu_copy


def _samples(source: Source, first: int, count: int) -> tuple[Any, Any]:
    return source.batch(np.arange(first, first + count) % max(1, len(source)), 0, first)
