"""Initial weights that depend on the seed and the parameter's name, and on no layout.

A model's spec opts in with `initial_values(name, block, generator)`, which fills a flat block of
the parameter `name`; or with `stored_rows(name, first, last)`, which reads pretrained ones.
Any other model keeps what its constructor gave it.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.distributed.shards import LocalShards
from trainer.models.spec import spec_of
from trainer.utils.seeds import derive_seed

BLOCK = 1 << 16


@contextlib.contextmanager
def empty_parameters(at_least: float = 0) -> Iterator[None]:
    """A context in which new parameters of `at_least` so many elements are on the meta device."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # One that is there already is tied, and has to stay the same object.
        if parameter.is_meta or parameter.numel() < at_least:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def take_values(model: nn.Module) -> dict[str, Tensor]:
    """Leaves the model's parameters on the meta device, and returns their values by name.

    Scalars and tensor subclasses stay as they are.
    """
    values = {}
    empty = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim and not parameter.is_meta and type(parameter.data) is Tensor:
            values[name] = parameter.detach()
            empty[parameter] = nn.Parameter(values[name].to("meta"), parameter.requires_grad)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in empty:
                setattr(module, name, empty[parameter])
    return values


def flat_values(draw: Any, seed: int, name: str, numel: int, start: int, stop: int) -> Tensor:
    """Generates elements `start` to `stop` of a flattened parameter, from only their blocks."""
    first = start // BLOCK
    last = math.ceil(stop / BLOCK)
    values = torch.empty(min(numel, last * BLOCK) - first * BLOCK)
    generator = torch.Generator()
    for index, block in enumerate(values.split(BLOCK), start=first):
        generator.manual_seed(derive_seed(seed, "weights", name, index))
        draw(name, block, generator)
    return values[start - first * BLOCK : stop - first * BLOCK]


def fill(
    model: nn.Module, seed: int, name: str, shards: LocalShards, whole: Tensor | None = None
) -> None:
    """Gives a rank's shards of a parameter their initial values.

    They come from `whole` if it is given, else from the model's pretrained or generated values.
    """
    spec = spec_of(model)
    for shard, view in shards.items():
        row_numel = math.prod(shard.shape[1:])
        slices = shard.slices()
        if whole is not None:
            view.copy_(whole[slices])
            continue
        first = shard.offset[0] if shard.offset else 0
        # A few rows at a time, because a shard may be a narrow column of a large weight.
        for rows in torch.atleast_1d(view).split(max(1, 64 * BLOCK // row_numel)):
            last = first + len(rows)
            values = spec.stored_rows(name, first, last) if spec.stored_rows else None
            if values is None:
                span = (math.prod(shard.shape), first * row_numel, last * row_numel)
                values = flat_values(spec.initial_values, seed, name, *span)
            rows.copy_(values.view(-1, *shard.shape[1:])[(slice(None), *slices[1:])])
            first = last


def materialise(model: nn.Module, seed: int, device: torch.device) -> None:
    """Puts the whole model on `device`, generating the parameters that are still empty."""
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    allocate(model, device)
    for name in empty:
        fill(model, seed, name, LocalShards.whole(model.get_parameter(name)))


def allocate(module: nn.Module, device: torch.device) -> None:
    """Puts `module` on `device`, with uninitialised memory for parameters on the meta device."""
    for parameter in module.parameters():
        if parameter.is_meta:
            uninitialised = torch.empty_like(parameter, device=device)
            # Swapping keeps the object, and with it every tie.
            torch.utils.swap_tensors(
                parameter, nn.Parameter(uninitialised, parameter.requires_grad)
            )
    module.to(device)
