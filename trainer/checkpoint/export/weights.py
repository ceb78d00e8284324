"""Writes a checkpoint's weights as safetensors, a few rows at a time.

The safetensors library would want all tensors in memory at once.
"""

import functools
import json
import math
import struct
from collections.abc import Collection
from pathlib import Path

import torch

from trainer.checkpoint.format import MODEL
from trainer.checkpoint.reading import Checkpoint
from trainer.distributed.shards import TensorShard
from trainer.models.hf.stored import DTYPES, LazyTensor
from trainer.models.hf.weights import plain_name
from trainer.utils.errors import InputError
from trainer.utils.files import replacing, write_atomically

# How many bytes of a tensor are in memory at a time.
_SLAB = 64 << 20
# The most bytes in one file of a model, as in `save_pretrained`.
_PART = 50 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Two matrices, or two stacks of them, whose product is added to a weight.
Factors = tuple[torch.Tensor, torch.Tensor]


def tensors_of(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    adapters: dict[str, Factors] | None = None,
    keep_fp32: Collection[str] = (),
) -> dict[str, LazyTensor]:
    """The model's tensors. Those in fp32 come as `dtype`, unless a part of their name says not to.

    `adapters` are LoRA's, by the plain name of the weight that they are merged into.
    """
    tensors = {}
    for key, (shape, stored) in sorted(checkpoint.tensors.items()):
        if key.startswith(MODEL) and not (adapters and ".lora_" in key):
            name = plain_name(key.removeprefix(MODEL)) if adapters else key.removeprefix(MODEL)
            is_cast = stored == torch.float32 and not any(part in name for part in keep_fp32)
            form = (tuple(shape), dtype if is_cast else stored)
            read = functools.partial(_rows, checkpoint, key, *form, (adapters or {}).get(name))
            tensors[name] = LazyTensor(*form, read)
    return tensors


def _rows(
    checkpoint: Checkpoint,
    key: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    factors: Factors | None,
    first: int,
    last: int,
) -> torch.Tensor:
    size = (last - first, *shape[1:]) if shape else ()
    offset = (first, *(0 for _ in shape[1:])) if shape else ()
    slab = torch.empty(size, dtype=torch.float32 if factors else dtype)
    checkpoint.read({key: TensorShard(shape, offset, size).holding(slab)})
    if not factors:
        return slab
    left, right = factors
    return slab.add_(left[first:last] @ (right[first:last] if right.ndim == 3 else right)).to(dtype)


def write_safetensors(tensors: dict[str, LazyTensor], path: Path, checkpoint: Checkpoint) -> None:
    """Writes `tensors`, which come from `checkpoint`, to `path`."""
    # Widest first, which keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    metadata = {"format": "pt", "step": str(checkpoint.progress.step)} | checkpoint.manifest.aliases
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (shape, dtype, _) in tensors.items():
        if dtype not in _DTYPE_NAMES:
            raise InputError(f"safetensors cannot hold {name}, which is {dtype}")
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in (tensor for tensor in tensors.values() if all(tensor.shape)):
            rows = max(1, _SLAB // (4 * math.prod(tensor.shape[1:])))
            for first in range(0, tensor.length, rows):
                slab = tensor.rows(first, min(tensor.length, first + rows))
                file.write(slab.contiguous().view(-1).view(torch.uint8).numpy().data)


def write_in_parts(tensors: dict[str, LazyTensor], path: Path, checkpoint: Checkpoint) -> Path:
    """Writes `path`, or for a large model numbered files and their index, which it then returns."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * tensor.dtype.itemsize,
        filename_pattern=f"{path.stem}{{suffix}}{path.suffix}",
        max_shard_size=_PART,
    )
    files = {path.with_name(file): names for file, names in split.filename_to_tensors.items()}
    index = path.with_name(f"{path.name}.index.json")
    index.unlink(missing_ok=True)  # An interrupted export must not mix its files with older ones.
    for file, names in files.items():
        write_safetensors({name: tensors[name] for name in names}, file, checkpoint)
    for stale in {path, *path.parent.glob(f"{path.stem}-?????-of-?????{path.suffix}")} - {*files}:
        stale.unlink(missing_ok=True)
    if not split.is_sharded:
        return path
    content = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    write_atomically(index, json.dumps(content, indent=2).encode())
    return index


def count_tensors(path: Path) -> int:
    """The number of tensors in a safetensors file, or in an index of such files."""
    if path.suffix == ".json":
        return len(json.loads(path.read_bytes())["weight_map"])
    with path.open("rb") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    return len(header.keys() - {"__metadata__"})
