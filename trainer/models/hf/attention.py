"""Lets a Hugging Face decoder take flat sequences, through the library's attention interface."""

from typing import Any

from torch import Tensor, nn

from trainer.data.batching.boundaries import Boundaries
from trainer.models.architectures import known
from trainer.models.attention import within_documents
from trainer.models.spec import ModelSpec

_NAME = "pitstop"
_DROPOUT_KEYS = ("dropout", "attention_dropout", "attn_pdrop")


def allow_boundaries(model: Any, spec: ModelSpec) -> None:
    """Makes the attention of `model` keep documents apart, if it is known to allow that."""
    import transformers

    settings = model.config
    if not known(settings).flat or not uses_sdpa(settings) or spec.depends_on_length:
        return
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, transformers.masking_utils.sdpa_mask)
    settings._attn_implementation = _NAME
    spec.boundary_takers = [""]
    spec.heads = settings.num_attention_heads
    spec.attention_dropout = any(getattr(settings, key, 0) for key in _DROPOUT_KEYS)


def uses_sdpa(settings: Any) -> bool:
    """Whether a model's attention is causal without being given a mask."""
    return settings._attn_implementation in ("sdpa", _NAME)


def add_positions(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """A forward pre-hook that gives the model each token's position in its own document."""
    if (boundaries := kwargs.get("boundaries")) is None:
        return args, kwargs
    # The library builds no mask if it gets one of four axes. This one is empty, so attention that
    # were to miss the boundaries would fail, and not mix the documents.
    no_mask = boundaries.positions.new_empty(1, 1, 0, 0).bool()
    return args, kwargs | {"position_ids": boundaries.positions, "attention_mask": no_mask}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    boundaries: Boundaries | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if boundaries is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    dropout = options.get("dropout", 0.0)
    window = options.get("sliding_window")
    return within_documents(q, k, v, boundaries, dropout, options.get("scaling"), window), None
