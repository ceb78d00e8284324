"""Frozen matrices in 4 bits, as QLoRA holds them. bitsandbytes does the arithmetic.

A packed weight stays an ordinary parameter. Each row holds its own codes and scales, as bytes under
a floating-point type, so every engine can shard and gather it by rows.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.spec import declare, spec_of
from trainer.utils import extras
from trainer.utils.errors import InputError

# So many neighbours in a row share a scale. With that in fp32, they take 36 bytes.
BLOCK = 64
_BLOCK_BYTES = BLOCK // 2 + 4
_MARK = "_packed_weights"
Rows = Callable[[str, int, int], Tensor | None]


def rounding(read: Rows, names: frozenset[str]) -> Rows:
    """A `stored_rows` that gives the weights with these `names` the values that NF4 has."""
    extras.require("bitsandbytes", "model.quantize")
    return functools.partial(_rounded_rows, read, names)


def _rounded_rows(read: Rows, names: frozenset[str], name: str, first: int, last: int) -> Any:
    rows: Any = read(name, first, last)
    return unpack(_pack(rows), torch.float32) if name in names else rows


def pack(model: nn.Module, dtype: torch.dtype) -> None:
    """Packs the model's `quantised` weights, which have no values yet, under the type `dtype`."""
    spec = spec_of(model)
    if not spec.quantised <= spec.base_names:
        raise InputError("model.quantize needs the frozen weights to be those of model.path")
    for path, _, name in (one.rpartition(".") for one in spec.quantised):
        module = model.get_submodule(path)
        shape = packed_shape(module.get_parameter(name).shape, dtype)
        setattr(module, name, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False))
        vars(module).setdefault(_MARK, set()).add(name)
        if isinstance(module, nn.Linear):
            vars(module)["forward"] = types.MethodType(_linear, module)
    read: Any = spec.stored_rows
    packed = functools.partial(_packed_rows, read.args[0], spec.quantised, dtype)
    declare(model, replace(spec, stored_rows=packed))


def packed_shape(shape: torch.Size, dtype: torch.dtype) -> torch.Size:
    """The shape of a weight once it is packed under the type `dtype`."""
    return torch.Size([*shape[:-1], shape[-1] // BLOCK * _BLOCK_BYTES // dtype.itemsize])


def _packed_rows(
    read: Rows, names: frozenset[str], dtype: torch.dtype, name: str, first: int, last: int
) -> Any:
    rows: Any = read(name, first, last)
    return _pack(rows).view(dtype) if name in names else rows


def _pack(rows: Tensor) -> Tensor:
    quantise = torch.ops.bitsandbytes.quantize_4bit.default
    parts = quantise(rows.float().contiguous(), BLOCK, "nf4", torch.uint8)
    return torch.cat([part.view(torch.uint8).view(*rows.shape[:-1], -1) for part in parts], dim=-1)


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a packed weight, or of some of its rows."""
    data = packed.view(torch.uint8).flatten(0, -2)
    width = data.shape[1] // _BLOCK_BYTES * BLOCK
    codes = data[:, : width // 2].reshape(-1, 1)
    scales = data[:, width // 2 :].reshape(-1).view(torch.float32)
    dequantise = torch.ops.bitsandbytes.dequantize_4bit.default
    rows = dequantise(codes, scales, BLOCK, "nf4", (len(data), width), dtype)
    return rows.view(*packed.shape[:-1], width)


def apply(product: Callable[..., Tensor], x: Tensor, module: nn.Module, name: str) -> Tensor:
    """`product(x, weight)` for the module's weight `name`, whether that is packed or not.

    `product(gradient, weight, True)` has to give the gradient of `x`.
    """
    weight = getattr(module, name)
    is_packed = name in getattr(module, _MARK, ())
    return _Product.apply(x, weight, product) if is_packed else product(x, weight)


class _Product(torch.autograd.Function):
    """Unpacks the weight in each of the two passes, so that it is not kept between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, product: Any) -> Tensor:
        """Multiplies in the type of `x`."""
        ctx.save_for_backward(packed)
        ctx.product = product
        return product(x, unpack(packed, x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Only `x` has a gradient."""
        (gradient,) = gradients
        weight = unpack(ctx.saved_tensors[0], gradient.dtype)
        return ctx.product(gradient, weight, True), None, None


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    outputs = apply(_matmul, x, layer, "weight")
    return outputs if layer.bias is None else outputs + layer.bias.to(x.dtype)


def _matmul(x: Tensor, weight: Tensor, backward: bool = False) -> Tensor:
    return x @ weight if backward else F.linear(x, weight)
