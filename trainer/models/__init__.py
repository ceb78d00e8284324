"""Plain single-device models, and the tools that initialise, inspect and split a model.

The module for each value of `model=` has `build(config, info)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer.utils.errors import InputError


class Penalised(NamedTuple):
    """A model's logits, and a term of its own that is added to the mean loss."""

    logits: Tensor
    penalty: Tensor


class CustomCall(NamedTuple):
    """Inputs that come with their own way to run a model: `forward(model, inputs, targets)`."""

    inputs: Any
    targets: Any
    forward: Callable[[nn.Module, Any, Any], Any]


def without_penalty(outputs: Any) -> tuple[Any, Tensor | None]:
    """Separates a model's outputs from its penalty, which is None if it has none."""
    return outputs if isinstance(outputs, Penalised) else (outputs, None)


def call(model: nn.Module, inputs: Any) -> Any:
    """Runs a model on a tensor, on positional arguments or on keyword arguments."""
    if isinstance(inputs, CustomCall):
        return inputs.forward(model, inputs.inputs, inputs.targets)
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def output_size(key: str, configured: int | None, of_data: int | None) -> int:
    """The number of tokens or classes that a model is built for."""
    size = configured or of_data
    if size is None:
        raise InputError(f"the data does not give a value for {key}; set it")
    if of_data and size < of_data:
        raise InputError(f"{key}={size} is less than the data's {of_data}")
    return size
