"""Builds the planner's `Job` from a config, with a profile of its model."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainer.config.schema import Config
from trainer.config.schema.model import DecoderConfig, ModelConfig
from trainer.config.schema.training import MUON, OptimizerConfig
from trainer.config.support import DEGREES, Splits
from trainer.config.tree import flatten, to_tree
from trainer.planning.layouts import KEYS, Job
from trainer.planning.machines import Machine
from trainer.planning.profile import Profiler, of_decoder
from trainer.utils.errors import InputError

if TYPE_CHECKING:
    from torch import nn


def job(
    config: Config,
    machine: Machine,
    ranks: int,
    per_node: int,
    profile: Profiler,
    splits: Splits,
    given: Any = KEYS,
) -> Job:
    """Builds the job to plan. The planner's keys that are `given` and not null stay fixed."""
    values = flatten(to_tree(config))
    fixed = {k: values[k] for k in KEYS if k in given and values.get(k) not in (None, "auto")}
    moments, elementwise = _optimizer(config.optimizer)
    cached = functools.cache(profile)
    return Job(config, machine, ranks, per_node, cached, moments, elementwise, fixed, splits)


def model_profiler(config: ModelConfig, model: "nn.Module", example: Any) -> Profiler:
    """Returns the profiler of a built model: formulas for a built-in decoder, else a trace."""
    # A task that calls the model itself gives a tuple as the example.
    if isinstance(config, DecoderConfig) and not isinstance(example, tuple):
        vocabulary = len(model.get_parameter("embed.tokens.weight"))
        return functools.partial(of_decoder, config, vocabulary, len(example[0]))
    from trainer.models.spec import spec_of
    from trainer.planning import traced

    # A tower's shapes follow from the values of its inputs, so only the text is traced.
    if spec_of(model).decoder and isinstance(example, dict) and "input_ids" in example:
        example = example["input_ids"]
    return functools.partial(traced.profile, model, example)


def model_splits(model: "nn.Module", example: Any) -> Splits:
    """The ways in which a built model can be split, when it is run on inputs like `example`."""
    from trainer.models import CustomCall
    from trainer.models.spec import spec_of
    from trainer.models.splits import splits_of

    is_tokens = getattr(example, "ndim", 0) == 2 and not example.is_floating_point()
    splits = splits_of(model, example.shape[1] if is_tokens else None)
    plan = spec_of(model).plan
    # A run may name these, and is then checked further. The planner does not risk them.
    risky = [] if plan and plan.before and plan.after else ["pp"]
    risky += [] if is_tokens or spec_of(model).is_chain else ["pp", "cp"]
    risky += [key for key in DEGREES if key != "ep" and isinstance(example, CustomCall)]
    return replace(splits, obstacles=dict.fromkeys(risky, "is not planned") | splits.obstacles)


def _optimizer(config: OptimizerConfig) -> tuple[float, bool]:
    """Returns how many numbers the optimizer keeps per weight, and whether it is element-wise.

    The usual ones are known, which spares a plan the import of torch. Muon is counted as the AdamW
    beside it, and a layout corrects that.
    """
    if config.target in ("torch.optim.AdamW", "torch.optim.Adam", MUON):
        moments = 3 if config.arguments.get("amsgrad") else 2
        return moments, True
    import torch

    from trainer.optim.checks import require_elementwise
    from trainer.optim.optimizer import build_optimizer, set_mode

    weight = torch.nn.Parameter(torch.ones(64, 64))
    optimizer = build_optimizer(config, {"weight": weight})
    weight.grad = torch.ones(64, 64)
    set_mode(optimizer, training=True)
    optimizer.step()
    state = optimizer.state[weight].values()
    state_bytes = sum(value.nbytes for value in state if torch.is_tensor(value))
    try:
        require_elementwise(config, "")
        elementwise = True
    except InputError:
        elementwise = False
    return state_bytes / weight.nbytes, elementwise
