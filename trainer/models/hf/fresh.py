"""Builds a model from its config, empty or with random weights, and never holds its large ones."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.models import initial
from trainer.models.hf.weights import plain_name
from trainer.models.spec import ModelSpec

# A parameter with at least so many elements is made by the ranks that hold it.
_LARGE = 1 << 20
_DRAWS = ("normal_", "uniform_")


def construct(auto: Any, settings: Any, empty_from: float = 0) -> Any:
    """A model in fp32, whose parameters of `empty_from` elements or more are on the meta device."""
    with initial.empty_parameters(empty_from), _EmptyStacks(max(empty_from, _LARGE)):
        return auto.from_config(settings, dtype=torch.float32, trust_remote_code=False)


class _EmptyStacks(TorchFunctionMode):
    """Makes large stacks on the meta device at once. One of DeepSeek's would take 30 GB."""

    def __init__(self, at_least: float) -> None:
        super().__init__()
        self._at_least = at_least

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros):
            empty = function(*args, **(kwargs or {}) | {"device": "meta"})
            if empty.ndim == 3 and empty.numel() >= self._at_least:
                return empty
        return function(*args, **kwargs or {})


def build(auto: Any, settings: Any, spec: ModelSpec) -> Any:
    """The model, with large weights on the meta device if their initialisation can be replayed."""
    model = construct(auto, settings, _LARGE)
    empty = {name: p for name, p in model.named_parameters() if p.is_meta}
    if not empty or all(p.is_meta for p in model.parameters()):
        return model
    # Once more, since what the constructors of torch's layers have drawn does not count.
    for initialised in (*model.modules(), *model.parameters()):
        vars(initialised).pop("_is_hf_initialized", None)
    with _Recorder(empty) as recorder, _Skips() as skips:
        model.initialize_weights()
    if skips.seen or recorder.calls.keys() != empty.keys():
        return construct(auto, settings, math.inf)
    spec.stored_rows = functools.partial(_rows, recorder.calls, torch.initial_seed())
    return model


class _Recorder(TorchDispatchMode):
    """Notes the call that has filled each parameter, and the elements that were then zeroed.

    A parameter that has been written in any other way has no entry.
    """

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.calls: dict[str, Any] = {}
        self._named = {p.untyped_storage()._cdata: (name, p) for name, p in parameters.items()}

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = operator.overloadpacket.__name__
        if method.endswith("_") and (found := self._named.get(args[0].untyped_storage()._cdata)):
            name, parameter = found
            view = args[0]
            if view.numel() == parameter.numel() and method in (*_DRAWS, "zero_"):
                self.calls[name] = (parameter.shape, method, args[1:], [])
            elif method == "zero_" and view.is_contiguous() and name in self.calls:
                self.calls[name][-1].append((view.storage_offset(), view.numel()))
            else:
                self.calls.pop(name, None)
        return operator(*args, **kwargs or {})


class _Skips(TorchFunctionMode):
    """Notices an initialiser that leaves a tensor out if it is on the meta device."""

    seen = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.seen |= result is True and getattr(function, "__self__", None) is Tensor.is_meta
        return result


def _rows(calls: dict[str, Any], seed: int, name: str, first: int, last: int) -> Tensor | None:
    if (name := plain_name(name)) not in calls:
        return None
    shape, method, arguments, zeroed = calls[name]

    def draw(_: str, block: Tensor, generator: torch.Generator) -> None:
        getattr(block, method)(*arguments, **{"generator": generator} if method in _DRAWS else {})

    start, stop = (row * math.prod(shape[1:]) for row in (first, last))
    values = initial.flat_values(draw, seed, name, shape.numel(), start, stop)
    for offset, count in zeroed:
        values[max(0, offset - start) : max(0, offset + count - start)] = 0
    return values.view(-1, *shape[1:])
