"""Gives a model's logits for the next token, with the cache of `transformers` or without any."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema.model import HFModelConfig
from trainer.models.spec import spec_of

# Takes the tokens so far.
NextLogits = Callable[[list[int]], Tensor]


def has_cache(model: nn.Module) -> bool:
    """Whether `CachedDecoder` can run it."""
    # peft's prompt tuning adds its tokens to every pass.
    tuning = getattr(model, "active_peft_config", None)
    return spec_of(model).decoder_only and not getattr(tuning, "is_prompt_learning", False)


def window(config: Any, model: Any, context: int) -> int:
    """How many tokens the model may see: all its positions if it is pretrained, else `context`."""
    if not (isinstance(config, HFModelConfig) and config.pretrained):
        return context
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else sys.maxsize


def uncached(model: Callable[[Tensor], Any], length_multiple: int = 1) -> NextLogits:
    """Runs all tokens each time, padded to a `length_multiple` as sequence parallelism needs."""

    def next_logits(token_ids: list[int]) -> Tensor:
        padding = -len(token_ids) % length_multiple
        outputs = model(torch.tensor([token_ids + [0] * padding]))
        # A model that can also return its loss, as nanoGPT's does, gives the logits first.
        logits = outputs[0] if type(outputs) in (tuple, list) else outputs
        return getattr(logits, "logits", logits)[0, -1 - padding]

    return next_logits


class CachedDecoder:
    """Runs a `transformers` decoder as `generate` does, on the one token that its cache lacks."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._arguments = inspect.signature(model.forward).parameters
        self._cached_ids: list[int] = []
        # By the keyword under which the model returns it and takes it back.
        self._cache: dict[str, Any] = {}

    def __call__(self, token_ids: list[int]) -> Tensor:
        from transformers.generation.utils import ALL_CACHE_NAMES

        if token_ids[:-1] != self._cached_ids:  # Another text, or the window has moved.
            self._cache = {}
        tokens = torch.tensor([token_ids], device=self.device)
        # Without positions, Qwen-VL would shift them by the images of its last training batch.
        optional = {"position_ids": torch.ones_like(tokens).cumsum(1) - 1, "logits_to_keep": 1}
        inputs = self.model.prepare_inputs_for_generation(
            tokens,
            next_sequence_length=1 if self._cache else None,
            is_first_iteration=not self._cache,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._arguments},
            **self._cache,
        )
        # This hook comes before the one that reduces the outputs to their logits.
        seen: list[Any] = []
        with self.model.register_forward_hook(lambda *call: seen.append(call[-1]), prepend=True):
            self.model(**inputs)
        (outputs,) = seen
        found = {name: getattr(outputs, name, None) for name in ALL_CACHE_NAMES}
        self._cache = {name: cache for name, cache in found.items() if cache is not None}
        self._cached_ids = list(token_ids)
        return getattr(outputs, "logits", outputs)[0, -1]
