"""Writes a checkpoint's weights as safetensors, a few rows at a time.

The safetensors library would want all tensors in memory at once.
"""

import json
import math
import struct
from pathlib import Path
from typing import BinaryIO

import torch

from trainer.checkpoint.format import MODEL
from trainer.checkpoint.reading import Checkpoint
from trainer.distributed.shards import TensorShard
from trainer.models.hf.weights import plain_name
from trainer.utils.errors import InputError
from trainer.utils.files import replacing

# How many bytes of a tensor are in memory at a time.
_SLAB = 64 << 20
_SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


# Two matrices, or two stacks of them, whose product is added to a weight.
Factors = tuple[torch.Tensor, torch.Tensor]


def write_safetensors(
    checkpoint: Checkpoint,
    path: Path,
    dtype: torch.dtype,
    adapters: dict[str, Factors] | None = None,
) -> int:
    """Writes the model's tensors to `path`, those in fp32 as `dtype`, and returns their number.

    `adapters` are LoRA's, by the plain name of the weight that they are merged into.
    """
    dtypes = {
        key: dtype if stored_dtype == torch.float32 else stored_dtype
        for key, (_, stored_dtype) in sorted(checkpoint.tensors.items())
        if key.startswith(MODEL) and not (adapters and ".lora_" in key)
    }
    # Widest first, which keeps every tensor aligned.
    keys = sorted(dtypes, key=lambda key: -dtypes[key].itemsize)
    metadata = {"format": "pt", "step": str(checkpoint.progress.step)} | checkpoint.manifest.aliases
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        if dtypes[key] not in _SAFETENSORS_DTYPES:
            raise InputError(f"safetensors cannot hold {key}, which is {dtypes[key]}")
        shape, _ = checkpoint.tensors[key]
        start = end
        end += shape.numel() * dtypes[key].itemsize
        entry = {
            "dtype": _SAFETENSORS_DTYPES[dtypes[key]],
            "shape": list(shape),
            "data_offsets": [start, end],
        }
        name = key.removeprefix(MODEL)
        header[plain_name(name) if adapters else name] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for key in keys:
            factors = (adapters or {}).get(plain_name(key.removeprefix(MODEL)))
            _write_tensor(file, checkpoint, key, dtypes[key], factors)
    return len(keys)


def _write_tensor(
    file: BinaryIO,
    checkpoint: Checkpoint,
    key: str,
    dtype: torch.dtype,
    factors: Factors | None,
) -> None:
    shape, _ = checkpoint.tensors[key]
    if not shape.numel():
        return
    rows = max(1, _SLAB // (math.prod(shape[1:]) * dtype.itemsize))
    for first in range(0, shape[0] if shape else 1, rows):
        size = (min(rows, shape[0] - first), *shape[1:]) if shape else ()
        offset = (first, *(0 for _ in shape[1:])) if shape else ()
        slab = torch.empty(size, dtype=torch.float32 if factors else dtype)
        checkpoint.read({key: TensorShard(tuple(shape), offset, size).holding(slab)})
        if factors:
            left, right = factors
            part = slice(first, first + rows)
            slab = slab.add_(left[part] @ (right[part] if right.ndim == 3 else right)).to(dtype)
        file.write(slab.reshape(-1).view(torch.uint8).numpy().data)
