"""Stores nested state as a flat dictionary of tensors and JSON values, and rebuilds it."""

import collections
from typing import Any

import numpy as np
from torch import Tensor

from trainer.utils.errors import InputError

Flat = dict[str, Any]
# Nested state is stored as a description under this key, and its tensors as "@0", "@1" and so on.
_TREE = "@tree"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_SCALARS = (bool, int, float, str, type(None))


class Unstorable(InputError):
    """State that is neither tensors, numbers and text, nor containers of them."""


def flatten_state(state: dict[Any, Any]) -> Flat:
    """`state` as a dictionary whose values are tensors or JSON. The tensors are not copied."""
    simple_keys = all(isinstance(key, str) and key.isidentifier() for key in state)
    if simple_keys and all(isinstance(v, Tensor) or type(v) in _SCALARS for v in state.values()):
        return dict(state)
    tensors: list[Tensor] = []
    description = describe(state, tensors)
    return {_TREE: description} | {f"@{number}": tensor for number, tensor in enumerate(tensors)}


def unflatten_state(flat: Flat) -> dict[Any, Any]:
    """The inverse of `flatten_state`."""
    return _rebuild(flat[_TREE], flat) if _TREE in flat else flat


def describe(value: Any, tensors: list[Tensor]) -> Any:
    """`value` as JSON. Each tensor is added to `tensors`, and stands as its number."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor) and not value.requires_grad:
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, dict):
        return {
            "dict": [
                [describe(key, tensors), describe(item, tensors)] for key, item in value.items()
            ]
        }
    if isinstance(value, collections.deque):
        return {"deque": [describe(item, tensors) for item in value], "maxlen": value.maxlen}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [describe(item, tensors) for item in value]}
    raise Unstorable(
        f"the state of an optimizer or callback holds a {type(value).__name__}, which a checkpoint "
        "cannot store; use tensors, numbers and text, in lists, tuples and dictionaries"
    )


def _rebuild(description: Any, flat: Flat) -> Any:
    """The inverse of `describe`, with the tensors taken from `flat`."""
    if not isinstance(description, dict):
        return description
    kind, content = next(iter(description.items()))
    if kind == "tensor":
        return flat[f"@{content}"]
    if kind == "dict":
        return {_rebuild(key, flat): _rebuild(value, flat) for key, value in content}
    items = [_rebuild(item, flat) for item in content]
    if kind == "deque":
        return collections.deque(items, description["maxlen"])
    return _SEQUENCES[kind](items)
