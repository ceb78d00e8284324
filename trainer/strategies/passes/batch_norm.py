"""Gives batch norm the statistics of each group of `train.norm_batch` samples, on any layout.

The result is that of one process which runs the groups one after the other.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from trainer.data.batching.loader import MicroBatch
from trainer.distributed.groups import split_world
from trainer.strategies import StrategyInputs

# The buffer with the share of a pass's rows that count. The others, which come last, are padding.
SHARE = "counted_share"


class BatchNorms:
    """The batch norms of one stage. All ranks construct it, and call `merge`, together."""

    def __init__(self, setup: StrategyInputs, layers: nn.Module) -> None:
        groups = setup.norm_groups
        dims = setup.dims
        norms: list[Any] = [one for one in layers.modules() if isinstance(one, _BatchNorm)]
        self._device = setup.world.device
        self._tracking = [one for one in norms if groups and one.running_mean is not None]
        team = groups.team if groups else 1
        self._teams = dims.dp // team
        self._team, member = divmod(dims.dp_rank(setup.world.rank), team)
        self._leads = not member and self._team < self._teams
        # Otherwise each pass is one whole group, and torch's own kernels do the work.
        self._masked = norms if groups and (team > 1 or dims.pp > 1) else []
        self._classes = {one: type(one) for one in norms}
        process_group = _team_group(setup, team) if team > 1 else None
        for one in norms:
            if self._masked or isinstance(one, nn.SyncBatchNorm):
                one.__class__ = _grouped(one.__class__)
                one.team = process_group
        self._before: list[Tensor] = []
        self._last: MicroBatch | None = None

    def close(self) -> None:
        """Gives the modules their own classes back, as the model may be the user's object."""
        for one, kind in self._classes.items():
            one.__class__ = kind
            vars(one).pop("team", None)
            # Not in place, as another thread may be reading them to rescue a replica.
            one._buffers = {name: value for name, value in one._buffers.items() if name != SHARE}

    def begin_step(self) -> None:
        """Notes the running statistics, if several teams are about to update their own."""
        self._last = None
        if self._tracking and self._teams > 1:
            self._start = self._flat()

    @contextlib.contextmanager
    def counting(self, micro: MicroBatch | None) -> Iterator[None]:
        """For a pass on `micro`, which may be a filler or padded. None is a call of a callback."""
        share = None
        if micro and self._masked:
            rows = micro.padded or micro.samples or 1
            share = torch.full((), micro.samples / rows, device=self._device)
        for one in self._masked:
            one.register_buffer(SHARE, share, persistent=False)
        is_filler = micro and not micro.samples
        if self._masked and micro is self._last:  # A pipeline has run it before, for its shapes.
            self._restore()
        elif is_filler or (self._masked and self._last is None):
            self._before = [buffer.clone() for buffer in self._buffers()]
        self._last = micro
        yield
        if is_filler:
            self._restore()

    @torch.no_grad()
    def merge(self, group: Any) -> None:
        """Composes the running statistics of the teams, which lie in `group`, in their order."""
        if not self._tracking or self._teams == 1:
            return
        (values, counts), (old_values, old_counts) = self._flat(), self._start
        updates = counts.new_zeros(self._teams, len(counts))
        if self._leads:
            updates[self._team] = counts - old_counts
        dist.all_reduce(updates, group=group)
        totals = old_counts + updates.sum(0)
        sizes = [2 * len(one.running_mean) for one in self._tracking]
        momenta = [-1 if one.momentum is None else one.momentum for one in self._tracking]
        momentum, repeats = (
            torch.tensor(numbers, pin_memory=values.is_cuda).to(self._device, non_blocking=True)
            for numbers in (momenta, sizes)
        )
        # Each later update decays this team's change. Without momentum, all count alike.
        decayed = (1 - momentum) ** updates[self._team + 1 :].sum(0)
        weights = torch.where(momentum < 0, counts / totals.clamp(min=1), decayed) * self._leads
        change = (values - old_values) * weights.repeat_interleave(repeats, output_size=len(values))
        dist.all_reduce(change, group=group)
        statistics = self._statistics()
        torch._foreach_copy_(statistics, (old_values + change).split(list(map(len, statistics))))
        torch._foreach_copy_(self._counts(), totals.unbind())

    def _statistics(self) -> list[Tensor]:
        return [each for one in self._tracking for each in (one.running_mean, one.running_var)]

    def _counts(self) -> list[Tensor]:
        return [one.num_batches_tracked for one in self._tracking]

    def _buffers(self) -> list[Tensor]:
        return self._statistics() + self._counts()

    def _flat(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._statistics()), torch.stack(self._counts())

    def _restore(self) -> None:
        for buffer, value in zip(self._buffers(), self._before, strict=True):
            buffer.data.copy_(value)  # Autograd has saved the buffer, but does not need its value.


def _team_group(setup: StrategyInputs, team: int) -> Any:
    """The process group of this rank's team, or None for a rank that is left over."""
    rows = [
        ranks[first : first + team]
        for ranks in setup.dims.groups("replica", "shard")
        for first in range(0, len(ranks) - team + 1, team)
    ]
    # Never the engine's own group, as ranks may launch its reductions at different times.
    group = split_world(rows) if team < setup.world.size else dist.new_group()
    return group if any(setup.world.rank in row for row in rows) else None


class _AnyBatchNorm(_BatchNorm):
    _check_input_dim = nn.SyncBatchNorm._check_input_dim


class _Unsynced(nn.SyncBatchNorm):
    """Comes between `SyncBatchNorm` and a subclass of it."""

    forward = _BatchNorm.forward


@functools.cache
def _grouped(kind: Any) -> type:
    """A subclass that takes its statistics from the team. Its `forward` may do more, as in timm."""
    # `SyncBatchNorm` would take all ranks' rows, and DDP refuses it on a CPU.
    bases: list[Any] = [] if kind is nn.SyncBatchNorm else [kind]
    if issubclass(kind, nn.SyncBatchNorm):
        bases.append(_Unsynced if bases else _AnyBatchNorm)
    plain = bases[0].forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (share := getattr(self, SHARE, None)) is None:
            return plain(self, *args, **kwargs)
        with _TeamStatistics(share, self.team):
            return plain(self, *args, **kwargs)

    return type(kind.__name__, tuple(bases), {"forward": forward})


class _TeamStatistics(TorchFunctionMode):
    """Replaces `F.batch_norm`, where that would use the statistics of this rank's rows."""

    def __init__(self, share: Tensor, group: Any) -> None:
        super().__init__()
        self.share = share
        self.group = group

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
        dims = [0, *range(2, x.ndim)]
        by_channel = (-1, *[1] * (x.ndim - 2))
        dtype = torch.promote_types(x.dtype, torch.float32)
        counted = torch.arange(len(x), device=x.device) + 0.5 < self.share * len(x)
        area = x.shape[2:].numel()
        # Sums of squares are exact enough around a value near the mean, and then in float64.
        pivot = x.detach().sum(dims, dtype=dtype) * (self.share > 0) / max(1, len(x) * area)
        centred = (x - pivot.view(by_channel)) * counted.view(*by_channel, 1)
        first, second = centred.sum(dims).double(), centred.square().sum(dims).double()
        pivot = pivot.double()
        count = counted.sum().double().expand_as(pivot) * area
        total = first + count * pivot
        sums = torch.stack([count, total, second + pivot * (first + total)])
        if self.group is not None:  # Its backward pass sums the ranks' gradients too.
            sums = functional.wait_tensor(functional.all_reduce(sums, "sum", self.group))
        count, total, squares = sums
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
        if running_mean is not None:
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (pivot - mean) * scale + (0 if bias is None else bias)
        shift, scale = (one.to(dtype).view(by_channel) for one in (shift, scale))
        return torch.addcmul(shift, centred, scale).to(x.dtype)
