"""What is known of the architectures of `transformers`, beyond what that library declares."""

from typing import Any, NamedTuple

from torch import nn


class Known(NamedTuple):
    """What the tests have shown of an architecture, by comparing it with `transformers`."""

    # Only attention mixes positions, and the model hands it all that its mask would say.
    flat: bool = True
    # Its layers are Llama's, so it can be rewired as a chain.
    chain: bool = False
    # Its layers have a module `experts` that stacks them as `trainer.models.experts.Experts` does.
    experts: bool = False


# By `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Known(chain=True)),
    **dict.fromkeys(("mixtral", "qwen3_moe"), Known(experts=True)),
    **dict.fromkeys(("smollm3", "gemma", "gemma3_text", "phi", "phi3", "gpt2"), Known()),
    **dict.fromkeys(("gpt_neox", "olmo", "olmo2", "starcoder2", "cohere", "granite"), Known()),
    "glm4": Known(),
}


def known(settings: Any) -> Known:
    """What is known of the architecture with this `transformers` config."""
    return ARCHITECTURES.get(settings.model_type, Known(flat=False))


def depends_on_length(settings: Any) -> bool:
    """Whether a sequence's length changes its result, as under LongRoPE, or has to be fixed."""
    rope = getattr(settings.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" or settings.model_type == "reformer"


def is_causal_by_class(model: nn.Module) -> bool:
    """Whether a model that the user has built is one of the library's causal language models."""
    library = type(model).__module__.partition(".")[0]
    by_name = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return library in ("transformers", "peft") and by_name
