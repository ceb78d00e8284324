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


def takes_boundaries(module: nn.Module) -> bool:
    """Whether a model or layer keeps documents apart, given the keyword `boundaries`."""
    return getattr(module, "_takes_boundaries", False)


def attention_heads(model: Any) -> int:
    """The heads that context parallelism can deal out, or 0 if it cannot split the model."""
    if not takes_boundaries(model):
        return 0
    return getattr(model.config, "heads", None) or model.config.num_attention_heads


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that turns each position into logits by itself, in a model of ours."""
    name = getattr(model, "_head_name", None)
    return model.get_submodule(name) if name else None


def output_size(key: str, configured: int | None, of_data: int | None) -> int:
    """The number of tokens or classes that a model is built for."""
    size = configured or of_data
    if size is None:
        raise InputError(f"the data does not give a value for {key}; set it")
    if of_data and size < of_data:
        raise InputError(f"{key}={size} is less than the data's {of_data}")
    return size
