"""Counts how many tokens each expert gets in a step, over all ranks, and evens that out."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.data import IGNORE
from trainer.data.batching.loader import MicroBatch
from trainer.models.experts import Router, count_choices, routes_by_itself
from trainer.models.spec import experts_of
from trainer.strategies import StrategyInputs
from trainer.strategies.context import non_padding_mask


class LoadCounter:
    """Counts for the experts in one stage. Padding, and passes that are run again, add nothing."""

    def __init__(self, setup: StrategyInputs, stage: nn.Module) -> None:
        self._by_targets = setup.task.is_default
        self._tp_rank, self._tp = setup.dims.position("tp", setup.world.rank)
        held = set(stage.modules())
        everywhere = list(filter(routes_by_itself, experts_of(setup.model)))
        self.shape = (len(everywhere), everywhere[0].num_experts if everywhere else 0)
        # By their place among all the model's.
        self._experts = {n: one for n, one in enumerate(everywhere) if one in held}
        routers = [module for module in setup.model.modules() if isinstance(module, Router)]
        self.routers = {n: router for n, router in enumerate(routers) if router in held}
        self._counts: dict[int, Tensor] = {}

    def count(self, micro: MicroBatch) -> None:
        """Takes in the choices of the forward pass that has just run on `micro`."""
        if not self._experts or not micro.samples:
            return
        chosen: list[Any] = [one.chosen for one in self._experts.values()]
        amounts = self._counted(micro, chosen[0]).long().reshape(-1, 1).expand_as(chosen[0])
        rows = [count_choices(one, amounts, self.shape[1]) for one in chosen]
        self._counts[id(micro)] = torch.stack(rows)

    def add_to(self, loads: Tensor) -> None:
        """Adds the counts since the last call to this stage's rows of `loads`."""
        if self._counts:
            first = min(self._experts)
            loads[first : first + len(self._experts)] += sum(self._counts.values())
        self._counts = {}

    def _counted(self, micro: MicroBatch, chosen: Tensor) -> Tensor:
        """Marks the routed tokens that count. Loaders pad differently, but agree on the targets."""
        if micro.non_padding_mask is not None:
            counted = micro.non_padding_mask
        elif not isinstance(micro.inputs, Tensor):
            counted = chosen.new_ones(1, len(chosen))
        elif not self._by_targets:
            counted = non_padding_mask(micro)
        elif micro.scored is None:
            counted = non_padding_mask(micro) & (micro.targets != IGNORE).view_as(micro.inputs)
        else:
            flat = torch.zeros_like(micro.inputs, dtype=torch.bool).flatten()
            counted = flat.scatter_(0, micro.scored, micro.targets[0] != IGNORE).view_as(
                micro.inputs
            )
        if self._tp > 1 and counted.numel() == self._tp * len(chosen):  # Sequence parallelism.
            return counted.chunk(self._tp, dim=1)[self._tp_rank]
        if counted.numel() != len(chosen):  # The task has called the model with tokens of its own.
            counted = chosen.new_ones(len(chosen))
        return counted * (self._tp_rank == 0)


def rebalance(counters: list[LoadCounter], setup: StrategyInputs) -> dict[str, Tensor]:
    """Updates the routers, and returns the load's metrics. All ranks call it together."""
    if not all(counters[0].shape):
        return {}
    loads = torch.zeros(counters[0].shape, dtype=torch.long, device=setup.world.device)
    for counter in counters:
        counter.add_to(loads)
    setup.world.all_reduce_sum(loads)
    for counter in counters:
        for layer, router in counter.routers.items():
            router.rebalance(loads[layer])
    relative = loads * loads.shape[1] / loads.sum(1, keepdim=True).clamp(min=1)
    return {"expert_load_max": relative.max(), "expert_load_min": relative.min()}
