"""Stores nested state as a flat dictionary of tensors and JSON values, and rebuilds it."""

import collections
import functools
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.utils.errors import InputError

Flat = dict[str, Any]
# Nested state is stored as a description under this key, and its tensors as "@0", "@1" and so on.
_TREE = "@tree"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_SCALARS = (bool, int, float, str, type(None))


class Unstorable(InputError):
    """State that is neither tensors, numbers and text, nor containers of them."""

    def __init__(self, what: str) -> None:
        self.what = (
            f"{what}, which a checkpoint cannot store; use tensors, numbers and text, in lists, "
            "tuples and dictionaries"
        )
        super().__init__(f"the state of an optimizer or callback holds {self.what}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args, vars(self)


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
    return rebuild(flat[_TREE], flat) if _TREE in flat else flat


def describe(value: Any, tensors: list[Tensor], detach: bool = False) -> Any:
    """`value` as JSON. Each tensor is added to `tensors`, and stands as its number.

    Without `detach`, it refuses a tensor that is part of the model.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor) and (detach or not value.requires_grad):
        tensors.append(value.detach() if value.requires_grad else value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors.append(torch.from_numpy(value.copy().reshape(-1).view(np.uint8)))
        return {"array": len(tensors) - 1, "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, bytes | PurePath):
        return {"bytes": value.hex()} if isinstance(value, bytes) else {"path": str(value)}
    inner = functools.partial(describe, tensors=tensors, detach=detach)
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, collections.Counter) else "dict"
        return {kind: [[inner(key), inner(item)] for key, item in value.items()]}
    if isinstance(value, collections.deque):
        return {"deque": list(map(inner, value)), "maxlen": value.maxlen}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: list(map(inner, value))}
    raise Unstorable(f"a {type(value).__name__}")


def rebuild(description: Any, flat: Flat) -> Any:
    """The inverse of `describe`, with the tensors taken from `flat`."""
    if not isinstance(description, dict):
        return description
    kind, content = next(iter(description.items()))
    if kind == "tensor":
        return flat[f"@{content}"]
    if kind == "array":
        raw = flat[f"@{content}"].cpu().numpy()
        return raw.view(description["dtype"]).reshape(description["shape"]).copy()
    if kind in ("bytes", "path"):
        return bytes.fromhex(content) if kind == "bytes" else Path(content)
    if kind in ("dict", "counter"):
        pairs = {rebuild(key, flat): rebuild(value, flat) for key, value in content}
        return pairs if kind == "dict" else collections.Counter(pairs)
    items = [rebuild(item, flat) for item in content]
    if kind == "deque":
        return collections.deque(items, description["maxlen"])
    return _SEQUENCES[kind](items)
