"""What the config and the class of a `transformers` model say, whoever has built it."""

import inspect
from typing import Any

from torch import nn

from trainer.data.batching.collate import SPAN_LABELS

# The settings with which a model adds a term to its cross-entropy.
_PENALTY_KEYS = ("output_router_logits", "z_loss_coefficient")


def by_layer(settings: Any, key: str) -> list[int]:
    """The values that a config's layers have for a size, which may differ among them."""
    layers = settings.per_layer_config if getattr(settings, "is_heterogeneous", 0) else [settings]
    return [size for layer in layers if (size := getattr(layer, key, None))]


def depends_on_length(settings: Any) -> bool:
    """Whether a sequence's length changes its result, as under LongRoPE, or has to be fixed."""
    rope = getattr(settings.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" or settings.model_type == "reformer"


def facts_of(model: nn.Module) -> dict[str, Any]:
    """The fields of a `ModelSpec` that a `transformers` model declares, also under a wrapper."""
    names = {module: name for name, module in model.named_modules()}
    inner: Any = next((one for one in names if hasattr(type(one), "can_generate")), None)
    if inner is None:
        return {}
    settings = inner.config
    text = settings.get_text_config()
    decoder_only = inner.can_generate() and not settings.is_encoder_decoder
    facts = {
        "layerdrop": _layerdrop(settings),
        "decoder": names.get(inner.get_decoder())
        if decoder_only and text is not settings
        else None,
    }
    if inner is not model and not hasattr(type(model), "get_base_model"):  # Unlike peft's.
        return facts | {"wraps_decoder": decoder_only}
    arguments = inspect.signature(inner.forward).parameters
    return facts | {
        "label_names": [name for name in arguments if "label" in name or name in SPAN_LABELS],
        "decoder_only": decoder_only,
        "has_penalty": any(getattr(text, key, None) for key in _PENALTY_KEYS),
    }


def _layerdrop(settings: Any) -> str | None:
    """The key, with its value, by which a `transformers` config skips layers at random."""
    for key, value in vars(settings).items():
        if key.endswith("layerdrop") and value:
            return f"{key}={value}"
        if key in settings.sub_configs and value and (nested := _layerdrop(value)):
            return f"{key}.{nested}"
    return None


def is_causal_by_class(model: nn.Module) -> bool:
    """Whether a model that the user has built is one of the library's causal language models."""
    library = type(model).__module__.partition(".")[0]
    by_name = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return library in ("transformers", "peft") and by_name
