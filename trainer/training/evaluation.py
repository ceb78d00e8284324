"""Scores each validation sample exactly once, on any number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.world import World
from trainer.strategies.passes.objective import add_up
from trainer.tasks.task import require_one_shape
from trainer.training.setup.train_state import TrainState


def evaluate(
    state: TrainState, most: int | None, should_continue: Callable[[], bool]
) -> dict[str, float]:
    """Scores each validation set, or `most` samples of each. All ranks call it together.

    `should_continue` is asked before each batch. If it says no, there are no scores.
    """
    strategy = state.strategy
    # A loss that couples samples needs batches that do not depend on the layout.
    size = state.train.global_batch if state.task.whole_batch else strategy.batch_split.capacity
    scores: dict[str, float] = {}
    with strategy.averaged():
        for name, loader in state.val_loaders.items():
            sums: dict[str, Any] = {}
            for batch in loader.eval_batches(most, size):
                if not should_continue():
                    return {}
                sums = add_up([sums, strategy.evaluate(batch)])
            numbers = state.task.summarize(_over_all_ranks(sums, state.world))
            suffix = f"/{name}" if name else ""
            scores |= {f"val_{key}{suffix}": value for key, value in numbers.items()}
    return scores


def _over_all_ranks(sums: dict[str, Any], world: World) -> dict[str, Tensor]:
    """The totals, in float64 on the CPU. A rank may lack some of the names, or all."""
    local = {
        name: torch.as_tensor(value, dtype=torch.float64).to(world.device)
        for name, value in sums.items()
    }
    shapes: dict[str, torch.Size] = {}
    for some in world.all_gather_object({name: value.shape for name, value in local.items()}):
        for name, shape in some.items():
            require_one_shape(name, shapes.setdefault(name, shape), shape)
    totals = {}
    for name, shape in shapes.items():
        total = torch.zeros(shape, dtype=torch.float64, device=world.device) + local.get(name, 0)
        totals[name] = world.all_reduce_sum(total).cpu()
    return totals
