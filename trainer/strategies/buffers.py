"""Keeps buffers, such as batch-norm statistics, equal on all ranks and free of skipped steps."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn


class BufferKeeper:
    """The first rank of `group` decides, so a checkpoint's one copy is what every rank holds."""

    def __init__(self, model: nn.Module, group: dist.ProcessGroup | None) -> None:
        self.model, self.group = model, group
        saved = model.state_dict()
        self.places: dict[torch.dtype, list[tuple[nn.Module, str]]] = defaultdict(list)
        for name, buffer in model.named_buffers():
            if name in saved:
                owner, _, leaf = name.rpartition(".")
                self.places[buffer.dtype].append((model.get_submodule(owner), leaf))

    def snapshot(self) -> list[Tensor]:
        return [_flat(_live(places)) for places in self.places.values()]

    def named(self, snapshot: list[Tensor]) -> dict[str, Tensor]:
        """The values in `snapshot`, under every name that their buffers have."""
        values: dict[Tensor, Tensor] = {}
        for places, flat in zip(self.places.values(), snapshot, strict=True):
            buffers = _live(places)
            values |= dict(zip(buffers, _shaped(flat, buffers), strict=True))
        every = self.model.named_buffers(remove_duplicate=False)
        return {name: values[buffer] for name, buffer in every if buffer in values}

    @torch.no_grad()
    def settle(self, before: list[Tensor], grad_norm: Tensor) -> None:
        for places, old in zip(self.places.values(), before, strict=True):
            buffers = _live(places)
            values = torch.where(grad_norm.isfinite(), _flat(buffers), old)
            if dist.get_world_size(self.group) > 1:
                dist.broadcast(values.view(torch.uint8), group=self.group, group_src=0)
            torch._foreach_copy_(buffers, _shaped(values, buffers))


def _live(places: list[tuple[nn.Module, str]]) -> list[Tensor]:
    """Looked up anew each time, because a forward pass may rebind a buffer."""
    return [getattr(module, name) for module, name in places]


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in buffers])


def _shaped(flat: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    parts = flat.split([buffer.numel() for buffer in buffers])
    return [part.view_as(buffer) for part, buffer in zip(parts, buffers, strict=True)]
