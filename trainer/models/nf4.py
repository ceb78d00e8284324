"""Frozen matrices in 4 bits, as QLoRA holds them. bitsandbytes does the arithmetic.

A packed weight stays an ordinary parameter. Each row holds its own codes and scales, so it can be
sharded and gathered by rows. It has to be of bytes: under a 16-bit float type, some would read as
NaN, which the CUDA kernel behind FSDP's copies rewrites.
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
Rows = Callable[[str, int, int], Tensor | None]


def rounding(read: Rows, names: frozenset[str]) -> Rows:
    """A `stored_rows` that gives the weights with these `names` the values that NF4 has."""
    extras.require("bitsandbytes", "model.quantize")
    return functools.partial(_rounded_rows, read, names)


def _rounded_rows(
    read: Rows, names: frozenset[str], name: str, first: int, last: int, packed: bool = False
) -> Any:
    rows: Any = read(name, first, last)
    if name not in names:
        return rows
    return _pack(rows) if packed else unpack(_pack(rows), torch.float32)


def pack(model: nn.Module) -> None:
    """Packs the model's `quantised` weights, which have no values yet."""
    spec = spec_of(model)
    if not spec.quantised <= spec.base_names:
        raise InputError("model.quantize needs the frozen weights to be those of model.path")
    for path, _, name in (one.rpartition(".") for one in spec.quantised):
        module = model.get_submodule(path)
        shape = packed_shape(module.get_parameter(name).shape)
        packed = torch.empty(shape, dtype=torch.uint8, device="meta")
        setattr(module, name, nn.Parameter(packed, requires_grad=False))
        if isinstance(module, nn.Linear):
            vars(module)["forward"] = types.MethodType(_linear, module)
    read: Any = spec.stored_rows
    declare(model, replace(spec, stored_rows=functools.partial(read, packed=True)))


def packed_shape(shape: torch.Size) -> torch.Size:
    """The shape of a weight once it is packed."""
    return torch.Size([*shape[:-1], shape[-1] // BLOCK * _BLOCK_BYTES])


def _pack(rows: Tensor) -> Tensor:
    quantise = torch.ops.bitsandbytes.quantize_4bit.default
    parts = quantise(rows.float().contiguous(), BLOCK, "nf4", torch.uint8)
    return torch.cat([part.view(torch.uint8).view(*rows.shape[:-1], -1) for part in parts], dim=-1)


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a packed weight, or of some of its rows."""
    data = packed.flatten(0, -2)
    width = data.shape[1] // _BLOCK_BYTES * BLOCK
    codes = data[:, : width // 2].reshape(-1, 1)
    scales = data[:, width // 2 :].reshape(-1).view(torch.float32)
    dequantise = torch.ops.bitsandbytes.dequantize_4bit.default
    rows = dequantise(codes, scales, BLOCK, "nf4", (len(data), width), dtype)
    return rows.view(*packed.shape[:-1], width)


def apply(product: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """`product(x, weight)`, whether the weight is packed or not.

    `product(gradient, weight, True)` has to give the gradient of `x`.
    """
    return product(x, weight) if weight.is_floating_point() else _Product.apply(x, weight, product)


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
    if not x.is_floating_point():
        raise InputError("this model casts inputs to its weights' type; remove model.quantize")
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    outputs = apply(_matmul, x, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias.to(x.dtype)


def _matmul(x: Tensor, weight: Tensor, backward: bool = False) -> Tensor:
    return x @ weight if backward else F.linear(x, weight)
