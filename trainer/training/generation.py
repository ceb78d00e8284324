"""Continues a text, one token at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.data import DataInfo
from trainer.data.text import tokenizers
from trainer.models.hf.stopping import stop_tokens
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """How many tokens to add, and how to draw them."""

    tokens: int
    temperature: float = 0.8
    top_k: int = 50
    seed: int = 0


class TextGenerator:
    """Continues prompts with any model that has learnt the data described by `info`."""

    def __init__(self, info: DataInfo, whose: str, length_multiple: int = 1) -> None:
        """Inputs are padded to a multiple of `length_multiple`, as sequence parallelism needs."""
        if info.pad_token is not None or info.labels:
            raise InputError(f"{whose} trains no causal language model, so it cannot continue text")
        if not info.tokenizer or not info.shape:
            raise InputError(
                f"{whose} was trained without a tokenizer; token files need data.tokenizer"
            )
        self.tokenizer = tokenizers.restore(info.tokenizer)
        self.stop_tokens = stop_tokens(self.tokenizer)
        self.context = info.shape[0]
        self.length_multiple = length_multiple

    def encode(self, prompt: str) -> list[int]:
        """The tokens that a continuation of `prompt` starts from."""
        return [*self.tokenizer.opening, *self.tokenizer.encode(prompt).tolist()]

    def generate(
        self,
        model: Callable[[Tensor], Any],
        prompt: str,
        sampling: Sampling,
        agree: Callable[[int], int] = int,
    ) -> str:
        """Returns `prompt` and its continuation. Several ranks `agree` on each token they draw."""
        token_ids = self.encode(prompt)
        generator = torch.Generator().manual_seed(sampling.seed % 2**63)
        for _ in range(sampling.tokens):
            logits = self._next_logits(model, token_ids[-self.context :])
            candidates = min(sampling.top_k or len(logits), len(logits))
            best = logits.topk(candidates if sampling.temperature else 1)
            odds = ((best.values - best.values[0]) / (sampling.temperature or 1)).softmax(0)
            token = agree(int(best.indices[torch.multinomial(odds, 1, generator=generator)]))
            if token in self.stop_tokens:
                break
            token_ids.append(token)
        return self.tokenizer.decode(token_ids[len(self.tokenizer.opening) :])

    def _next_logits(self, model: Callable[[Tensor], Any], token_ids: list[int]) -> Tensor:
        padding = -len(token_ids) % self.length_multiple
        outputs = model(torch.tensor([token_ids + [0] * padding]))
        # A model that can also return its loss, as nanoGPT's does, gives the logits first.
        logits = outputs[0] if type(outputs) in (tuple, list) else outputs
        logits = getattr(logits, "logits", logits)[0, -1 - padding, : self.tokenizer.vocab_size]
        return logits.double().cpu().nan_to_num()
