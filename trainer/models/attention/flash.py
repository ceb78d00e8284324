"""FlashAttention over documents. To import this is to import the compiler, which takes seconds."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.data.batching.boundaries import Boundaries

# torch 2.11 takes fewer key/value heads without being told.
_GROUPED: Any = dict.fromkeys(
    {"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float | None, window: int | None
) -> Any:
    """Attends over `[tokens, heads, head size]`."""
    offsets = boundaries.offsets
    longest = boundaries.longest
    reach = (window - 1 if window else -1, 0)
    return varlen_attn(
        q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=reach, **_GROUPED
    )
