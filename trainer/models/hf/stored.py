"""The tensors in a model's safetensors files, read by rows and dequantised on the way."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.utils import extras
from trainer.utils.errors import InputError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# What follows an FP8 weight's name in that of its scales.
_SCALES = ("_scale_inv", "_scale")


class LazyTensor(NamedTuple):
    """A tensor that is read when its values are asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Returns the rows from a first to a last one. A scalar is its own one row.
    rows: Callable[[int, int], Tensor]

    @property
    def length(self) -> int:
        """The number of its rows."""
        return self.shape[0] if self.shape else 1

    def whole(self) -> Tensor:
        """All its values."""
        return self.rows(0, self.length)


def in_file(file: Path) -> dict[str, LazyTensor]:
    """The tensors of one file. The library's reader would keep all that it has read in memory."""
    safetensors = extras.require("safetensors", "model=hf")
    try:
        # It checks the file. For torch it would also reserve memory for all of it.
        with safetensors.safe_open(file, "numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = stream.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{file} is missing, cut short or damaged: {error}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise InputError(f"{file} holds {key} as {entry['dtype']}, which Pitstop cannot read")
        form = (tuple(entry["shape"]), DTYPES[entry["dtype"]])
        start = data + entry["data_offsets"][0]
        tensors[key] = LazyTensor(*form, functools.partial(_read, file, start, *form))
    return tensors


def _read(
    file: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype, first: int, last: int
) -> Tensor:
    rows = torch.empty((last - first, *shape[1:]) if shape else (), dtype=dtype)
    with file.open("rb") as stream:
        stream.seek(start + first * math.prod(shape[1:]) * dtype.itemsize)
        if stream.readinto(rows.view(-1).view(torch.uint8).numpy().data) < rows.nbytes:
            raise InputError(f"{file} is cut short")
    return rows


def quantisation_of(settings: Any) -> dict[str, Any]:
    """How a `transformers` config says that its files are quantised, if they are."""
    configs = (settings, settings.get_text_config())
    return next(filter(None, (getattr(one, "quantization_config", None) for one in configs)), {})


def can_dequantise(quantisation: dict[str, Any]) -> bool:
    """Whether it is FP8 or MXFP4."""
    method = quantisation.get("quant_method")
    is_fp8 = method == "compressed-tensors" and quantisation.get("format") == "float-quantized"
    return is_fp8 or method in ("fp8", "fbgemm_fp8", "mxfp4")


def dequantised(
    tensors: dict[str, LazyTensor], quantisation: dict[str, Any]
) -> dict[str, LazyTensor]:
    """`tensors` with each FP8 or MXFP4 weight and its scales as one tensor in fp32."""
    result = dict(tensors)
    groups = (quantisation.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    block = next(filter(None, [quantisation.get("weight_block_size"), *blocks]), None)
    for key, tensor in tensors.items():
        name = key.removesuffix("_blocks")
        if name != key and (scales := result.pop(f"{name}_scales", None)):
            experts, rows, count, packed = result.pop(key).shape
            read = functools.partial(_from_mxfp4, tensor, scales)
            result[name] = LazyTensor((experts, 2 * count * packed, rows), torch.float32, read)
        elif tensor.dtype in _FP8:
            if not (found := [key + ending for ending in _SCALES if key + ending in tensors]):
                raise InputError(f"{key} is stored in FP8, and has no {key}_scale_inv beside it")
            read = functools.partial(_from_fp8, tensor, result.pop(found[0]), block)
            result[key] = LazyTensor(tensor.shape, torch.float32, read)
    return result


def _from_mxfp4(blocks: LazyTensor, scales: LazyTensor, first: int, last: int) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rows = (blocks.rows(first, last), scales.rows(first, last))
    return convert_moe_packed_tensors(*rows, dtype=torch.float32, rows_per_chunk=1 << 16)


def _from_fp8(
    weight: LazyTensor, scales: LazyTensor, block: list[int] | None, first: int, last: int
) -> Tensor:
    """There is a scale for the tensor, for each row or for each block. Last blocks may be short."""
    grid = scales.whole()
    grid = (grid - 127.0).exp2() if grid.dtype == torch.uint8 else grid.float()
    grid = grid.view(*grid.shape, *[1] * (len(weight.shape) - grid.ndim))
    sides = [*[0] * len(weight.shape), *(block or ())][-len(weight.shape) :]
    for dim, (size, count, side) in enumerate(zip(weight.shape, grid.shape, sides, strict=True)):
        if not side or math.ceil(size / side) != count:
            side, rest = divmod(size, count)
            if rest:
                raise InputError(
                    f"the model's config does not say how {count} FP8 scales fit {size}"
                )
        if count > 1:
            places = torch.arange(size) if dim else torch.arange(first, last)
            grid = grid.index_select(dim, places // side)
    return weight.rows(first, last).float() * grid
