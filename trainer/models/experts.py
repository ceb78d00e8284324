"""A dropless mixture of experts, on grouped matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema.model import LlamaConfig
from trainer.distributed.groups import all_to_all
from trainer.models import nf4

_BALANCE_RATE = 0.01
# By the name of a stack of weights: two stacks whose product is added to it, and a factor on that.
Adapters = dict[str, tuple[Tensor, Tensor, float]]


class Router(nn.Module):
    """Picks each token's experts, and weighs them as Mixtral does.

    A bias on the choice alone keeps the load even, with no term in the loss. It follows from whole
    counts over the global batch, so it is the same under every layout.
    """

    nudges: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        assert config.experts
        self.active = config.experts_per_token
        self.rate = _BALANCE_RATE if config.balance_rate is None else config.balance_rate
        self.weight = nn.Parameter(torch.empty(config.experts, config.width))
        # The bias in units of `rate`. An engine would round a float to 16 bits.
        self.register_buffer("nudges", torch.zeros(config.experts, dtype=torch.int32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts of `[tokens, width]` and their weights, both `[tokens, k]`."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        chosen = (logits.detach() + self.rate * self.nudges).topk(self.active).indices
        if self.active == 1:  # Normalised, the weight would be 1 and give the router no gradient.
            return chosen, logits.softmax(-1).gather(-1, chosen)
        return chosen, logits.gather(-1, chosen).softmax(-1)

    def rebalance(self, load: Tensor) -> None:
        """Favours the experts that got fewer tokens than the mean in a step, and not the others."""
        self.nudges += (load.sum() - load * len(load)).sign().int()


class Experts(nn.Module):
    """Gated MLPs, stacked along the first dimension of their weights as in `transformers`."""

    has_gate = True
    has_bias = False
    is_transposed = False

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * hidden, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, hidden))
        self.num_experts = count
        # Under expert parallelism: the process group whose ranks each hold some of the experts.
        self.expert_group: Any = None
        # The latest pass's choices, from which the load is counted.
        self.chosen: Tensor | None = None

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sends each token to its `chosen` experts, and adds up their outputs with `weights`."""
        return route(self, x, chosen, weights)

    def _apply_gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def route(
    experts: Any, x: Tensor, chosen: Tensor, weights: Tensor, adapters: Adapters | None = None
) -> Tensor:
    """The forward pass of `Experts`, or of a module of `transformers` with the same attributes."""
    experts.chosen = chosen
    tokens, active = chosen.shape
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    order, inverse = _sorting(chosen.flatten())
    counts = count_choices(chosen, torch.ones_like(chosen), experts.num_experts)
    rows = _Reorder.apply(x.to(dtype), order, inverse, active)
    apply = _apply if experts.expert_group is None else _apply_across_ranks
    rows = apply(experts, rows, counts, adapters or {})
    outputs = _Reorder.apply(rows, inverse, order, 1).view(tokens, active, -1)
    with torch.autocast(device, enabled=False):
        return (outputs * weights[..., None].to(dtype)).sum(1)


class MixtureOfExperts(nn.Module):
    """A router and its experts, in the place of a block's MLP."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.router = Router(config)
        self.experts = Experts(len(self.router.weight), config.width, config.mlp_width)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[batch, time, width]` to the same shape."""
        tokens = x.flatten(0, -2)
        return self.experts(tokens, *self.router(tokens)).reshape(x.shape)


def routes_by_itself(module: nn.Module) -> bool:
    """Whether it holds experts and runs `route`."""
    return hasattr(module, "expert_group")


def count_choices(chosen: Tensor, amounts: Tensor, experts: int) -> Tensor:
    """Adds up the `amounts` for each expert. `bincount` would make the host wait for a GPU."""
    return amounts.new_zeros(experts).index_add_(0, chosen.flatten(), amounts.flatten())


def _apply(experts: Any, rows: Tensor, counts: Tensor, adapters: Adapters) -> Tensor:
    """Runs this rank's experts on `rows`, which are sorted by expert."""
    if experts.has_gate:
        rows = experts._apply_gate(_project(experts, "gate_up_proj", rows, counts, adapters))
    else:
        rows = experts.act_fn(_project(experts, "up_proj", rows, counts, adapters))
    return _project(experts, "down_proj", rows, counts, adapters)


def _project(experts: Any, name: str, rows: Tensor, counts: Tensor, adapters: Adapters) -> Tensor:
    """Applies the experts' layer `name`, with its adapter and its bias."""

    def product(x: Tensor, weight: Tensor, backward: bool = False) -> Tensor:
        is_transposed = experts.is_transposed != backward
        return _grouped_linear(x, weight.mT if is_transposed else weight, counts)

    outputs = nf4.apply(product, rows, getattr(experts, name))
    if name in adapters:
        left, right, scale = adapters[name]
        # An adapter has all experts' factors. Its gradient is summed over the ranks as any other.
        first = experts.expert_group.rank() * len(counts) if experts.expert_group else 0
        own = slice(first, first + len(counts))
        idle = -left.shape[2] % 8  # The kernel's rows are multiples of 16 bytes.
        left, right = F.pad(left[own] * scale, (0, idle)), F.pad(right[own], (0, 0, 0, idle))
        inner, outer = (left, right) if experts.is_transposed else (right, left)
        outputs = outputs + product(product(rows, inner.contiguous()), outer.contiguous())
    if experts.has_bias:
        bias = getattr(experts, f"{name}_bias").to(outputs.dtype)
        outputs = outputs + bias.repeat_interleave(counts, dim=0, output_size=rows.shape[0])
    return outputs


def _grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    weight = weight.to(rows.dtype)
    # A compiled graph aligns its inputs by itself.
    offset = 0 if torch.compiler.is_compiling() else weight.storage_offset()
    sizes = (offset, *weight.shape[1:])
    if rows.element_size() > 4 or any(size * rows.element_size() % 16 for size in sizes):
        # The kernel takes only rows that start at multiples of 16 bytes.
        parts = rows.split(counts.tolist())
        return torch.cat([F.linear(*pair) for pair in zip(parts, weight.unbind(), strict=True)])
    return F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))


def _apply_across_ranks(experts: Any, rows: Tensor, counts: Tensor, adapters: Adapters) -> Tensor:
    """Sends the rows to the ranks that hold their experts, and brings the outputs back."""
    group = experts.expert_group
    arriving = all_to_all(counts, group).view(group.size(), -1)
    sent, received = split_sizes(counts.view_as(arriving), arriving, len(rows))
    rows = all_to_all(rows, group, received, sent)
    count = rows.shape[0]
    # They arrive by rank, and within that by expert.
    own = torch.arange(arriving.shape[1], device=rows.device).repeat(group.size())
    order, inverse = _sorting(own.repeat_interleave(arriving.flatten(), output_size=count))
    rows = _Reorder.apply(rows, order, inverse, 1)
    counts = arriving.sum(0)
    # No row may arrive, which a graph cannot branch on. The kernel needs one, and the other ranks
    # wait for the weights' gradient. So the last expert gets a row of zeros.
    if torch.compiler.is_compiling() or not count:
        counts = torch.cat([counts[:-1], counts[-1:] + 1])
        rows = _apply(experts, F.pad(rows, (0, 0, 0, 1)), counts, adapters).narrow(0, 0, count)
    else:
        rows = _apply(experts, rows, counts, adapters)
    return all_to_all(_Reorder.apply(rows, inverse, order, 1), group, sent, received)


def split_sizes(leaving: Tensor, arriving: Tensor, rows: int) -> list[list[int]]:
    """How many of its `rows` this rank sends to each rank, and how many it gets from each.

    The host waits for the device here.
    """
    return torch.stack([leaving.sum(1), arriving.sum(1)]).cpu().tolist()


def even_split_sizes(leaving: Tensor, arriving: Tensor, rows: int) -> list[list[int]]:
    """Stands for `split_sizes` in a rehearsal, whose tensors have no values."""
    size, extra = divmod(rows, len(leaving))
    return [[size + (rank < extra) for rank in range(len(leaving))]] * 2


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts `keys`, and the one that undoes that."""
    order = keys.argsort(stable=True)
    places = torch.arange(keys.shape[0], device=keys.device)
    return order, torch.empty_like(order).scatter_(0, order, places)


class _Reorder(torch.autograd.Function):
    """Puts rows in `order`, after taking each `repeats` times.

    Its gradient is a gather too. That of indexing would add atomically, in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, repeats: int) -> Tensor:
        """Returns the reordered rows."""
        ctx.save_for_backward(inverse)
        ctx.repeats = repeats
        return rows.index_select(0, order // repeats if repeats > 1 else order)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        """Puts the gradient's rows back, and adds up those of a repeated row."""
        rows = gradients[0].index_select(0, *ctx.saved_tensors)
        if ctx.repeats > 1:
            rows = rows.unflatten(0, (-1, ctx.repeats)).sum(1)
        return rows, None, None, None
