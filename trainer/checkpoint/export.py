"""Writes a checkpoint's weights as safetensors, a few rows at a time.

The safetensors library would want all tensors in memory at once.
"""

import json
import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import torch

from trainer.checkpoint.format import MODEL
from trainer.checkpoint.reading import Checkpoint
from trainer.checkpoint.shards import Pieces
from trainer.errors import InputError

_SLAB = 64 << 20
_CODES = {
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


def export(checkpoint: Checkpoint, path: Path, dtype: torch.dtype) -> int:
    """Floating-point tensors become `dtype`. Returns how many tensors it wrote."""
    kinds = {
        key: dtype if stored == torch.float32 else stored
        for key, (_, stored) in sorted(checkpoint.tensors.items())
        if key.startswith(MODEL)
    }
    # Widest first, which keeps every tensor aligned.
    keys = sorted(kinds, key=lambda key: -kinds[key].itemsize)
    about = {"format": "pt", "step": str(checkpoint.progress.step)} | checkpoint.manifest.aliases
    header: dict[str, object] = {"__metadata__": about}
    end = 0
    for key in keys:
        if kinds[key] not in _CODES:
            raise InputError(f"safetensors cannot hold {key}, which is {kinds[key]}")
        shape = checkpoint.tensors[key][0]
        start, end = end, end + shape.numel() * kinds[key].itemsize
        entry = {"dtype": _CODES[kinds[key]], "shape": list(shape), "data_offsets": [start, end]}
        header[key.removeprefix(MODEL)] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for key in keys:
                _write_tensor(file, checkpoint, key, kinds[key])
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return len(keys)


def _write_tensor(file: BinaryIO, checkpoint: Checkpoint, key: str, dtype: torch.dtype) -> None:
    shape = checkpoint.tensors[key][0]
    if not shape.numel():
        return
    rows = max(1, _SLAB // (math.prod(shape[1:]) * dtype.itemsize))
    for first in range(0, shape[0] if shape else 1, rows):
        size = (min(rows, shape[0] - first), *shape[1:]) if shape else ()
        corner = (first, *[0] * (len(shape) - 1)) if shape else ()
        slab = torch.empty(size, dtype=dtype)
        checkpoint.read({key: Pieces(shape, {corner: slab})})
        file.write(slab.reshape(-1).view(torch.uint8).numpy().data)
