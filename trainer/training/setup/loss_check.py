"""Tries a user's loss before training, to find a mean or a loss that couples samples."""

import logging
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.models import call, without_penalty
from trainer.models.spec import spec_of
from trainer.tasks.task import REMEDY_FOR_A_MEAN
from trainer.training.setup.components import Components
from trainer.training.setup.trial_copy import is_small, trial_copy
from trainer.utils.errors import InputError
from trainer.utils.seeds import seed_all

log = logging.getLogger(__name__)

_TOLERANCE = 2e-3
# A loss that draws random numbers is tried with this many seeds, and may be off by this many
# standard errors. By chance, about one in 100,000 is off by more.
_SEEDS = 6
_STANDARD_ERRORS = 8


class _Ratio(NamedTuple):
    """The loss of some samples over the sum of their halves' losses."""

    value: float
    tolerance: float

    def is_near(self, expected: float) -> bool:
        return math.isclose(self.value, expected, abs_tol=expected * self.tolerance)


def check_loss(
    config: Config, world: World, components: Components, unsplit: bool, continues: bool
) -> None:
    """Refuses a loss that is a mean, and one that couples samples unless batches are `unsplit`.

    All ranks call it together, since a loss may have collectives of its own.
    """
    task = components.task
    if task.whole_batch or (task.is_default and not spec_of(components.model).users_code):
        return
    task.may_couple = True
    with world.sync_errors():
        found = _try(config, components, world.device)
    ratio = world.broadcast_object(found)
    if isinstance(ratio, str):
        task.check_in_first_step(None if continues else ratio)
        return
    if ratio.is_near(1):
        return
    if task.is_mean and ratio.is_near(2):
        raise InputError("the task's reduction is mean, and its loss is a sum; remove reduction")
    if not task.is_mean and (0.4 < ratio.value < 0.9 or ratio.is_near(0.5)):
        raise InputError(
            f"the loss is a mean, or has one in it: twice the batch gives {2 * ratio.value:.2f} "
            "times the loss. Return the sum, also from the model if that computes it, and Pitstop "
            f"divides it by the number of targets on all ranks; {REMEDY_FOR_A_MEAN}"
        )
    if not unsplit:
        train = config.train
        share = math.ceil(train.largest_batch / world.size)
        gathered = "" if task.is_built_in else "or add task.whole_batch=true, "
        raise InputError(
            f"the loss couples the samples of a batch: the whole gives {ratio.value:.3f} times "
            "what its halves do, so micro-batches or ranks would change it. Train on one rank, "
            f"with train.micro_batch={train.largest_batch}, {gathered}or couple only groups of "
            f"samples with train.norm_batch={min(share, train.micro_batch or share)} or less. "
            "If it is a mean, its count has to be what it divides by"
        )


def _try(config: Config, components: Components, device: torch.device) -> _Ratio | str:
    """The ratio, or why there is none."""
    problem = ""
    # Some models take derivatives in their forward pass.
    for with_gradients in (False, True):
        try:
            with torch.set_grad_enabled(with_gradients), _WithoutDropout():
                loss = _trial_loss(config, components, device)
                return _ratio(loss, components) or "its value is 0, not finite or too random"
        except InputError:
            raise
        except Exception as error:  # Users' models may do anything, such as need a full batch.
            log.info("the loss could not be tried before training (%r)", error)
            problem = problem or f"it raised {type(error).__name__}"
    return problem


def _trial_loss(
    config: Config, components: Components, device: torch.device
) -> Callable[[Any, int], float]:
    """The summed loss of a batch under a seed, on a copy of the model in training mode."""
    task = components.task
    model = trial_copy(components.model, config.train.seed, device).requires_grad_(False)
    for module in model.modules():
        _steady(module, device)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def loss(batch: Any, seed: int) -> float:
        for name, value in buffers.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, value.clone())
        seed_all(seed, device)
        inputs, targets = tree_map_only(Tensor, lambda t: t.to(device, copy=True), batch)
        outputs, _ = without_penalty(call(model, task.model_inputs(inputs, targets)))
        return task.losses(outputs, targets, task.count(batch[1])).total.item()

    return loss


def _steady(module: nn.Module, device: torch.device) -> None:
    """Turns off noise, and batch norm's statistics, which `train.norm_batch` takes care of."""
    if isinstance(module, _BatchNorm):
        module.training = False
        if module.running_mean is None:
            module.running_mean = torch.zeros(module.num_features, device=device)
            module.running_var = torch.ones(module.num_features, device=device)
    elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        module.dropout = 0.0
    elif not (module._modules or module._parameters):  # Dropout, stochastic depth and the like.
        module.training = False


class _WithoutDropout(TorchFunctionMode):
    """Turns off the dropout that a model calls as a function."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention and "dropout_p" in (kwargs or {}):
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs or {})


def _ratio(loss: Callable[[Any, int], float], components: Components) -> _Ratio | None:
    half = 4 if is_small(components.model) else 2
    batch = components.samples(0, 2 * half)
    wholes = [loss(batch, seed) for seed in range(2)]
    is_random = not math.isclose(*wholes, rel_tol=_TOLERANCE / 4)
    wholes += [loss(batch, seed) for seed in range(2, _SEEDS) if is_random]
    if not all(math.isfinite(one) and one for one in wholes):
        return None

    def against(halves: list[Any]) -> _Ratio:
        seeds = range(_SEEDS, 3 * _SEEDS, 2) if is_random else [0]
        sums = [loss(halves[0], seed) + loss(halves[1], seed + 1) for seed in seeds]
        value = statistics.fmean(wholes) / (statistics.fmean(sums) or math.nan)
        if not (is_random and math.isfinite(value)):
            return _Ratio(value, _TOLERANCE)
        spreads = (statistics.stdev(some) / statistics.fmean(some) for some in (wholes, sums))
        error = math.hypot(*spreads) / math.sqrt(_SEEDS)
        return _Ratio(value, max(_TOLERANCE, _STANDARD_ERRORS * error))

    ratio = against([components.samples(first, half) for first in (0, half)])
    # `collate` may pad or mix samples. That is no fault of the loss, so also try
    # the two halves of the collated batch.
    try:
        if not ratio.is_near(1):
            cut = against([_half(batch, 0), _half(batch, 1)])
            ratio = cut if cut.is_near(1) else ratio
    except Exception as error:  # Its tensors do not have one row for each sample.
        log.info("the trial batch cannot be cut (%r)", error)
    # Too much noise would let a mean pass for a sum.
    is_clear = ratio.tolerance < 0.25 or not ratio.is_near(1)
    return ratio if math.isfinite(ratio.value) and is_clear else None


def _half(batch: Any, number: int) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.chunk(2)[number], batch)
