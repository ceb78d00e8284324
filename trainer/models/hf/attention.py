"""Lets a Hugging Face decoder take flat sequences, through the library's attention interface."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.data.batching.boundaries import Boundaries
from trainer.models.architectures import by_layer
from trainer.models.attention import within_documents
from trainer.models.hf import probe
from trainer.models.spec import ModelSpec
from trainer.utils.errors import brief

_NAME = "pitstop"
_PROBE = "pitstop_probe"
_DROPOUT_KEYS = ("dropout", "attention_dropout", "attn_pdrop")


def allow_boundaries(model: Any, context: int, spec: ModelSpec, expected: Tensor) -> None:
    """Makes the attention of `model` keep documents apart, if its logits stay as `expected`."""
    import transformers

    settings = model.config.get_text_config()
    own = settings._attn_implementation
    if own != "sdpa" or spec.depends_on_length:
        spec.obstacles["cp"] = "its attention is not the plain scaled dot product"
        return
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, transformers.masking_utils.sdpa_mask)
    transformers.AttentionInterface.register(_PROBE, _values_alone)
    transformers.AttentionMaskInterface.register(_PROBE, functools.partial(_last_row, context))
    try:
        reason = _why_not_flat(model, settings, expected)
    except Exception as error:
        reason = f"its attention does not take a flat sequence ({brief(error)})"
    settings._attn_implementation = own if reason else _NAME
    if reason:
        spec.obstacles["cp"] = reason
        return
    # Not on the model itself, which hands its own mask to a router's balance loss.
    model.base_model.register_forward_pre_hook(_add_positions, with_kwargs=True)
    spec.boundary_takers = [""]
    spec.heads = math.gcd(*by_layer(settings, "num_attention_heads"))
    spec.attention_dropout = any(getattr(settings, key, 0) for key in _DROPOUT_KEYS)


def _why_not_flat(model: Any, settings: Any, expected: Tensor) -> str | None:
    """Tries the model with attention that mixes nothing, on a sample's end, and then flat."""
    tokens = probe.tokens(model)
    flat = Boundaries.of(np.full(2, probe.LENGTH), 1, tokens.numel())
    end = slice(probe.COMMON, probe.LENGTH)
    settings._attn_implementation = _PROBE
    unmixed = probe.logits(model, tokens[:1])
    with model.base_model.register_forward_pre_hook(_add_positions, with_kwargs=True):
        shard = flat.map(lambda tensor: tensor[..., end])
        if not probe.agree(probe.logits(model, tokens[:1, end], boundaries=shard), unmixed[:, end]):
            return "it mixes positions outside its attention"
        settings._attn_implementation = _NAME
        with _FarAlong(tokens.numel()):
            joined = probe.logits(model, tokens.view(1, -1), boundaries=flat)
    if not probe.agree(joined.view_as(expected), expected):
        return "its result changes when documents are joined"
    return None


def _last_row(context: int, mask_function: Any, **_: Any) -> Tensor:
    """In place of a mask: which tokens the last one of a whole context may see."""
    zero = torch.tensor(0)
    return mask_function(zero, zero, torch.tensor(context - 1), torch.arange(context))


def _values_alone(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    """Attention that mixes no positions. It raises if the mask says more than the window does."""
    if attention_mask is None:
        raise ValueError("it gets no mask, and so may choose its tokens in another way")
    if attention_mask.numel():
        window = given.get("sliding_window") or len(attention_mask)
        if not attention_mask.equal(torch.arange(len(attention_mask)).flip(0) < window):
            raise ValueError("only its mask says which tokens it sees")
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return value.transpose(1, 2).contiguous(), None


class _FarAlong(TorchFunctionMode):
    """Shifts any count along the sequence, which a model must not use in place of the positions."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result + 10**6 if function is torch.arange and args == (self._length,) else result


def _add_positions(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """A forward pre-hook that gives the model each token's position in its own document."""
    given = [one for one in (*args, *kwargs.values()) if not isinstance(one, int | None)]
    if (boundaries := kwargs.get("boundaries")) is not None:
        kwargs = kwargs | {"position_ids": boundaries.positions}
    elif len(given) > 1:
        return args, kwargs
    # The library builds no mask if it gets one of four axes, and so does not wait for the GPU.
    # This one is empty, so attention that were to miss the boundaries would fail.
    return args, kwargs | {"attention_mask": given[0].new_empty(1, 1, 0, 0).bool()}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    boundaries: Boundaries | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options.get("sliding_window")
    if boundaries is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        if attention_mask is not None and not attention_mask.numel():
            length = query.shape[2]
            attention_mask = None
            if window and window < length:
                band = query.new_ones(1, 1, length, length, dtype=torch.bool)
                attention_mask = band.tril().triu(1 - window)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    dropout = options.get("dropout", 0.0)
    mixed = within_documents(q, k, v, boundaries, dropout, options.get("scaling"), window)
    return mixed.contiguous(), None
