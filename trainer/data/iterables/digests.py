"""Digests of users' samples, which say whether a stream has given the same ones again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

# WebDataset adds these. They change with a signature or a mount, while the sample does not.
_WHEREABOUTS = ("__url__", "__local_path__")
_PLAIN = {str, int, float, bool, type(None)}


def digest_of(sample: Any) -> int:
    """A digest of 63 bits. It covers the attributes of an object, but not those of theirs."""
    digest = xxhash.xxh3_64()
    _add(sample, digest)
    return digest.intdigest() >> 1


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's values, of any type and layout."""
    flat = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    # Even a contiguous tensor may have any stride if it has one element.
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def _add(value: Any, digest: xxhash.xxh3_64, in_object: bool = False) -> None:
    if isinstance(value, Tensor):
        digest.update(bytes_of(value))
    elif isinstance(value, np.ndarray):
        _add(value.tolist() if value.dtype.hasobject else value.tobytes(), digest)
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif isinstance(value, str | int | float | np.generic):
        digest.update(ascii(value).encode())
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            if key not in _WHEREABOUTS:
                _add(value[key], digest, in_object)
    elif isinstance(value, list | tuple):
        if _PLAIN.issuperset(map(type, value)):  # A long list of tokens is one call.
            digest.update(ascii(value).encode())
        else:
            for item in value:
                _add(item, digest, in_object)
    elif dataclasses.is_dataclass(value):
        _add([getattr(value, field.name) for field in dataclasses.fields(value)], digest)
    elif hasattr(value, "tobytes"):  # Such as a Pillow image.
        digest.update(value.tobytes())
    elif not (in_object or callable(value)):  # What that refers to in turn may be the data set.
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        _add({name: getattr(value, name, None) for name in names}, digest, in_object=True)
