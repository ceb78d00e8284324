"""Chooses `train.norm_batch`, and how many ranks share each group of that many samples."""

import itertools
import math

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.config.schema.training import TrainConfig
from trainer.data.batching.loader import NormGroups
from trainer.distributed.parallel_dims import ParallelDims
from trainer.models.spec import spec_of
from trainer.models.weight_use import WeightUse
from trainer.training.setup.components import Components
from trainer.utils.errors import InputError


def batch_norms(model: nn.Module) -> list[str]:
    """The names of the batch norms that use the statistics of their batch."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    ]


def couples_within_a_rank(components: Components) -> bool:
    """Whether the model's own loss couples samples, in a way that ranks cannot share."""
    return spec_of(components.model).has_penalty or components.task.needs_groups


def takes_groups(train: TrainConfig, components: Components) -> bool:
    """Whether it matters which samples go through the model together."""
    spec = spec_of(components.model)
    may_couple = spec.users_code or not components.task.is_default
    declared = bool(train.norm_batch) and may_couple
    return declared or couples_within_a_rank(components) or bool(batch_norms(components.model))


def choose(
    train: TrainConfig,
    components: Components,
    use: WeightUse,
    dims: ParallelDims,
    micro_batch: int,
    may_grow: bool,
) -> NormGroups:
    """The groups for passes of `micro_batch` samples, which the result exceeds if it `may_grow`."""
    names = batch_norms(components.model)
    # Ranks share only batch norm's statistics, and only if all of them are sure to reach it.
    skipped = tuple(f"{name}." for name in use.irregular | use.conditional)
    shared = names and not any(f"{name}.".startswith(skipped) for name in names)
    widest = dims.dp if shared and not couples_within_a_rank(components) else 1
    batch = train.largest_batch
    most = min(micro_batch, math.ceil(batch / dims.dp))
    one_pass = widest * (dims.equal_micro_batches(batch, most)[0] if dims.pp > 1 else most)
    size = min(batch, train.norm_batch or _default_size(train, one_pass, bool(names)))
    least = math.ceil(size / widest)
    if least > micro_batch and train.norm_batch and not may_grow:
        raise InputError(
            f"train.norm_batch={size} does not fit one pass of {widest} x "
            f"train.micro_batch={micro_batch} samples; set train.micro_batch={least}, or "
            f"train.norm_batch={widest * micro_batch}"
        )
    teams = min(math.ceil(batch / size), dims.dp // math.ceil(size / max(least, micro_batch)))
    return NormGroups(size, min(widest, size, dims.dp // teams), least)


def _default_size(train: TrainConfig, one_pass: int, needs_two: bool) -> int:
    """That of the fewest equal groups, unless that leaves batch norm one sample for the last."""
    size = math.ceil(train.largest_batch / math.ceil(train.largest_batch / one_pass))
    batches = [batch for batch in train.by_stage.batch_sizes if batch > 1]
    if size == 1 or not needs_two:
        return size
    nearest = itertools.chain(range(size, 1, -1), itertools.count(size + 1))
    return next(one for one in nearest if all(batch % one != 1 for batch in batches))
