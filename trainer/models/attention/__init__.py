"""Causal attention within each document of a batch, with no mask over the whole of it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.batching.boundaries import Boundaries
from trainer.distributed.groups import all_to_all


def within_documents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    boundaries: Boundaries,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Attends over `[batch, time, heads, head size]`, to at most `window` tokens with its own."""
    batch = q.shape[:2]
    device = q.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else v.dtype
    q, k, v = (x.flatten(0, 1).to(dtype) for x in (q, k, v))
    if (group := boundaries.group) is not None:
        q, k, v = (_all_tokens_of_some_heads(x, group) for x in (q, k, v))
    if boundaries.rows and boundaries.rows[1] <= (window or math.inf):
        mixed = _by_rows(q, k, v, boundaries.rows, dropout, scale)
    elif dropout or not _has_a_kernel(q, v):
        mixed = _one_by_one(q, k, v, boundaries, dropout, scale, window)
    else:
        from trainer.models.attention import flash

        mixed = flash.attend(q, k, v, boundaries, scale, window)
    if group is not None:
        mixed = _all_heads_of_some_tokens(mixed, group)
    return mixed.unflatten(0, batch)


def causal(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None = None) -> Tensor:
    """Attends over `[batch, time, heads, head size]`, where each row is one document."""
    # Transposed last, because CUDA's kernels lay their output out like `q`, and in any other
    # layout the next matmul would have to copy it.
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = bool(q.shape[1] != k.shape[1])
    mixed = F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=grouped
    )
    return mixed.transpose(1, 2)


def _by_rows(
    q: Tensor, k: Tensor, v: Tensor, rows: tuple[int, int], dropout: float, scale: float | None
) -> Tensor:
    """Attends over a flat sequence of equal documents, for which cuDNN has a kernel."""
    tokens = rows[0] * rows[1]
    padding = q.shape[0] - tokens
    if padding:
        q, k, v = (x[:tokens] for x in (q, k, v))
    q, k, v = (x.unflatten(0, rows) for x in (q, k, v))
    mixed = causal(q, k, v, dropout, scale).flatten(0, 1)
    return F.pad(mixed, (0, 0, 0, 0, 0, padding)) if padding else mixed


def _all_tokens_of_some_heads(x: Tensor, group: Any) -> Tensor:
    """Trades this rank's sequence shard for its share of the heads, as Ulysses does.

    Key/value heads are repeated if their number does not divide by the ranks.
    """
    ranks = group.size()
    if (repeats := ranks // math.gcd(ranks, x.shape[1])) > 1:
        x = x.repeat_interleave(repeats, dim=1)
    by_rank = x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return all_to_all(by_rank, group)


def _all_heads_of_some_tokens(x: Tensor, group: Any) -> Tensor:
    by_rank = all_to_all(x.contiguous(), group).unflatten(0, (group.size(), -1))
    return by_rank.transpose(0, 1).flatten(1, 2)


def _has_a_kernel(q: Tensor, v: Tensor) -> bool:
    """Whether FlashAttention takes these tensors."""
    size = q.shape[-1]
    return size == v.shape[-1] and size % 8 == 0 and size <= 256 and runs_flash(q.device, q.dtype)


def runs_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has FlashAttention for numbers of this type."""
    is_gpu = device.type == "cuda"
    return is_gpu and dtype.itemsize == 2 and torch.cuda.get_device_properties(device).major >= 8


# It would be compiled again for every batch. Unlike the public name, this imports no compiler.
@torch._disable_dynamo
def _one_by_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    boundaries: Boundaries,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    parts = []
    for document in zip(*(x.split(boundaries.lengths) for x in (q, k, v)), strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in document)
        for queries, keys, mask in _query_blocks(q, window):
            mixed = F.scaled_dot_product_attention(
                q[:, :, queries],
                k[:, :, keys],
                v[:, :, keys],
                attn_mask=mask,
                dropout_p=dropout,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
            parts.append(mixed.squeeze(0).transpose(0, 1))
    # One document needs no copy, which the next layer would keep beside attention's own output.
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _query_blocks(q: Tensor, window: int | None) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Cuts a document's queries so that no mask outgrows the window, and gives each part's keys."""
    length = q.shape[2]
    if not window or length <= window:
        yield slice(None), slice(None), None
        return
    band = q.new_ones(window, 2 * window, dtype=torch.bool).tril(window).triu(1)
    yield slice(window), slice(window), None
    for start in range(window, length, window):
        count = min(window, length - start)
        yield (
            slice(start, start + count),
            slice(start - window, start + count),
            band[:count, : window + count],
        )
