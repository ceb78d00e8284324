"""Checks before training that try a user's model on a copy, with a few real samples."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.config.schema import Config
from trainer.data.batching.collate import PROBE_BATCH_SIZE, input_names
from trainer.distributed import host_memory
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.models import weight_use
from trainer.models.copies import meta_copy
from trainer.models.spec import spec_of
from trainer.models.weight_use import WeightUse
from trainer.strategies.blocks import find_blocks
from trainer.training.setup.components import Components
from trainer.training.setup.norm_batch import batch_norms
from trainer.training.setup.trial_copy import is_small, trial_copy
from trainer.utils.errors import InputError

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_PROBES = 8


def require_room_for_batch(samples: int, example: Any, dims: ParallelDims, world: World) -> None:
    """Refuses a global batch whose inputs no host can hold. All ranks call it together."""
    inputs = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    needed = sum(leaf.nbytes for leaf in inputs) / PROBE_BATCH_SIZE * samples / dims.dp
    available = host_memory.total() // world.local_size
    with world.sync_errors():
        if needed > available:
            raise InputError(
                f"train.global_batch={samples} gives each rank {needed / 2**30:,.0f} GiB of "
                f"samples a step, and it has {available / 2**30:,.0f}; "
                "the batch is counted in samples"
            )


def observe_weights(config: Config, components: Components, dims: ParallelDims) -> WeightUse:
    """How a model treats its weights, as far as its spec and a few forward passes show."""
    model = components.model
    spec = spec_of(model)
    if config.strategy.name == "ddp" and not (dims.dp > 1 and batch_norms(model)):
        return WeightUse()
    names = {module: name for name, module in model.named_modules()}
    blocks = [names[block] for block in find_blocks(model)]
    if spec.layerdrop:
        return WeightUse(set(blocks), set(blocks), f", because of the model's {spec.layerdrop}")
    task = components.task
    is_users = spec.users_code or (task.calls_the_model and not task.is_built_in)
    has_towers = spec.decoder is not None and bool(input_names(components.inputs))
    batches = _one_batch_of_each_kind(components) if is_users or has_towers else []
    use = _traced(config, components, blocks, batches) if is_users else WeightUse()
    if has_towers:
        towers = {name for name in blocks if not name.startswith(f"{spec.decoder}.")}
        use.irregular |= towers
        use.conditional |= towers if len(batches) > 1 else set()
        use.input_names = input_names(components.inputs)
    return use


def _one_batch_of_each_kind(components: Components) -> list[tuple[Any, Any]]:
    """Batches that differ in which inputs they have, among some from all over the data."""
    first = (components.inputs, components.targets)
    if not (names := input_names(components.inputs)):
        return [first]
    size = len(components.data.train)
    indices = {*range(min(size, _PROBES)), *range(0, size, max(1, size // _PROBES))}
    batches = (
        components.data.train.batch(np.full(PROBE_BATCH_SIZE, index), 0, 0) for index in indices
    )
    return list(({input_names(batch[0]): batch for batch in batches} | {names: first}).values())


def _traced(
    config: Config, components: Components, blocks: list[str], kinds: list[tuple[Any, Any]]
) -> WeightUse:
    model = components.model
    try:
        examples = [components.task.model_inputs(*batch) for batch in kinds]
        copy_on_meta, inputs = meta_copy(model, examples)
        return weight_use.observe(copy_on_meta, blocks, inputs)
    except Exception as error:  # It needs real numbers, most likely to branch on them.
        log.info("the model does not run on the meta device (%r)", error)
    try:
        if is_small(model):
            pairs = [*kinds, *(components.samples(first, 2) for first in range(0, 12, 2))]
            batches = (components.task.model_inputs(*pair) for pair in pairs)
            return weight_use.observe(trial_copy(model, config.train.seed, _CPU), blocks, batches)
    except Exception as error:  # Users' models may do anything, such as run on CUDA alone.
        log.info("the model does not run on the CPU (%r)", error)
    return WeightUse(unknown=True)
