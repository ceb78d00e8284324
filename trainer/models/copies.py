"""A copy of a model that holds no memory, for trying a forward pass without consequences."""

import copy
import itertools
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def meta_copy(model: nn.Module, inputs: Any) -> tuple[nn.Module, Any]:
    """Copies `model` and `inputs` to the meta device, without copying any values."""
    state = itertools.chain(model.parameters(), model.buffers())
    memo = {id(t): t.detach().to("meta").requires_grad_(t.requires_grad) for t in state}
    return copy_with(model, memo), tree_map_only(Tensor, lambda t: t.to("meta"), inputs)


def copy_with(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy, in which `memo` has the stand-ins for some objects, by their ids."""
    # A computed tensor, as `weight_norm` keeps one, refuses to be copied.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {
        id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and t.grad_fn
    }
    return copy.deepcopy(model, computed | memo)
