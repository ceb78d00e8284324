"""Chooses the form in which a run's model gets its samples, and builds the loaders for that."""

from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trainer.config.schema import Config
from trainer.data import Source
from trainer.data.batching.balance import PassLimits
from trainer.data.batching.loader import BatchSplit, Loader, sample_shapes
from trainer.data.batching.order import SampleOrder
from trainer.data.batching.unpadded import (
    BalancedLoader,
    BoundariesLoader,
    FlatLoader,
    LabelledLoader,
    MediaLoader,
    RowsLoader,
)
from trainer.data.formats.mixture import streams_in
from trainer.data.iterables import IterableLoader, IterableSource
from trainer.data.media.chats import ChatSource
from trainer.data.media.speech import SpeechSource
from trainer.data.remote import ahead
from trainer.data.text.labelled import LabelledSource
from trainer.distributed import devices
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.models.attention import runs_flash
from trainer.models.spec import spec_of
from trainer.training.setup.components import Components
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed

# A CPU gains little speed from a pass of more tokens than this, or of more tokens times weights,
# whichever is more. It would only take more memory.
_CPU_TOKENS = 256
_CPU_WORK = 1 << 35
# A GPU's matmuls are fastest on multiples of this. It also keeps sizes of 1 from the compiler.
_GPU_MULTIPLE = 16


def loader_class(
    components: Components,
    dims: ParallelDims,
    device: torch.device,
    dtype: torch.dtype,
    in_groups: bool,
) -> type[Loader]:
    """The loader that computes the least padding and still gives the same loss.

    Samples that go through the model `in_groups` cannot be sorted by their lengths.
    It refuses `data.mask_documents` where the documents could not be kept apart.
    """
    data = components.data
    spec = spec_of(components.model)
    task = components.task
    if data.info.processor is not None and dims.pp * dims.cp > 1:
        raise InputError(
            "records with images or audio do not go with strategy.pp or strategy.cp, which divide "
            "only text; use strategy=fsdp without them"
        )
    if isinstance(data.train, LabelledSource | SpeechSource | ChatSource):
        by_length = MediaLoader if isinstance(data.train, ChatSource) else LabelledLoader
        return Loader if task.whole_batch or in_groups else by_length
    # A user's task sees the padding, and its result must not change.
    sees_padding = not task.is_default or in_groups
    if not data.has_documents:
        if not data.is_text or data.targets_per_sample or sees_padding:
            return Loader
        if spec.takes_boundaries:
            # Without its kernel, a GPU would be called for each record in each layer.
            has_kernel = runs_flash(device, dtype) and not spec.attention_dropout
            return (
                FlatLoader
                if device.type == "cpu" or has_kernel or dims.pp * dims.cp > 1
                else RowsLoader
            )
        takes_any_length = spec.causal and not spec.depends_on_length
        return RowsLoader if takes_any_length and dims.pp == 1 else Loader
    if not data.is_text:
        raise InputError("data.mask_documents needs every source of the mixture to be built in")
    if task.calls_the_model:
        raise InputError(
            f"the task {task.name} calls the model itself, so data.mask_documents cannot tell the "
            "model where documents begin; use data.packing=none"
        )
    if spec.takes_boundaries:
        return BoundariesLoader if sees_padding else FlatLoader
    obstacles = {
        f"the task {task.name}, which expects whole samples": not task.is_default,
        "train.norm_batch, for batch norm or a router's balance loss": in_groups,
        f"strategy.pp={dims.pp}, which needs rows of one length": dims.pp > 1,
        "a result that depends on the length, as under LongRoPE": spec.depends_on_length,
    }
    if obstacle := next((what for what, present in obstacles.items() if present), None):
        raise InputError(
            f"data.mask_documents has to give this model each document as a row of its own, and "
            f"that does not go with {obstacle}; use data.packing=none"
        )
    return RowsLoader


def pass_limits(
    config: Config, split: BatchSplit, world: World, weights: int, planned: bool
) -> PassLimits:
    """What a pass without padding may take: the tokens of a padded one, in more samples.

    A `train.micro_batch` that the user has set, and that is not just `planned`, still limits them.
    """
    tokens = split.micro_batch * (config.context or 1)
    if split.passes or (config.train.micro_batch and not planned):
        return PassLimits(tokens, split.micro_batch)
    if world.device.type == "cpu":
        tokens = min(tokens, max(_CPU_TOKENS, _CPU_WORK // max(1, weights)))
    return PassLimits(tokens)


def build_loaders(
    config: Config,
    world: World,
    components: Components,
    kind: type[Loader],
    split: BatchSplit,
    limits: PassLimits,
) -> tuple[Loader, dict[str, Loader]]:
    """The loader of the training data, and that of each validation set by its name."""
    data = components.data
    task = components.task
    options: dict[str, Any] = {}
    if issubclass(kind, BalancedLoader):
        dims = ParallelDims.of(config.strategy, world.size)
        options = {
            "limits": limits,
            "context": (data.info.shape or [0])[0],
            "multiple": dims.tp * dims.cp * (_GPU_MULTIPLE if world.device.type == "cuda" else 1),
            "packed": data.has_documents,
            "selects_targets": bool(spec_of(components.model).head) and dims.cp == 1,
        }
        if isinstance(data.train, ChatSource):
            options["selects_targets"] &= task.is_default
            options["in_each_pass"] = config.strategy.name == "deepspeed"
        if isinstance(data.train, SpeechSource) and not data.train.processor.window:
            # Such an encoder may hear the padding, which would depend on a clip's neighbours.
            options["limits"] = replace(limits, samples=1)

    def build(source: Source, training: bool) -> Loader:
        seed = derive_seed(config.train.seed, "train" if training else "val")
        workers = _num_workers(config.loader.workers, world, components, training)
        streams = streams_in(source).values()
        for stream in streams:  # The workers tokenise, and the rank itself cuts its batches.
            stream.workers = max(1, workers // len(streams))
        loader = (IterableLoader if isinstance(source, IterableSource) else kind)(
            source,
            SampleOrder(len(source), seed) if training and data.shuffle else None,
            split,
            task.count,
            seed,
            world.device,
            0 if streams else workers,
            data.targets_per_sample if training and task.is_default else None,
            sample_shapes(components.inputs),
            # All ranks have to go through a stream alike, so none may look further than another.
            (2 if ahead.ranges_of(source) else 1) if streams else None,
            **options,
        )
        if isinstance(loader, IterableLoader):
            loader.join(world)
        return loader

    train = build(data.train, training=True)
    return train, {name: build(source, training=False) for name, source in data.val_sets.items()}


def _num_workers(
    configured: int | None, world: World, components: Components, training: bool
) -> int:
    """The number of loader processes: `loader.workers`, or a choice by the data and device."""
    if configured is not None:
        return configured
    costly = components.data.costly
    # A forked worker cannot use CUDA, and is not worth starting for an evaluation of tokens.
    on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(components.example))
    if on_gpu or not (training or costly):
        return 0
    spare_cores = devices.cores() // world.local_size - 1
    return max(1, min(8, spare_cores)) if world.device.type == "cuda" else int(costly)
