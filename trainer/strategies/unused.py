"""Gives a zero gradient to the parameters that a backward pass did not reach."""

from collections.abc import Iterable

import torch
from torch import nn


class UnusedParameters:
    """DDP waits for every parameter. Its own remedy walks the graph and adds a collective.

    One process does the same, so what a parameter gets never depends on how a batch was split.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._all = [parameter for parameter in parameters if parameter.requires_grad]
        self._reached: set[torch.Tensor] = set()
        for parameter in self._all:
            parameter.register_post_accumulate_grad_hook(self._reached.add)

    def watch(self) -> None:
        self._reached.clear()

    def fill(self) -> None:
        """For those not reached since `watch`."""
        if len(self._reached) < len(self._all):
            unused = [parameter for parameter in self._all if parameter not in self._reached]
            torch.autograd.backward(unused, [torch.zeros_like(p) for p in unused])
