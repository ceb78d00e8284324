"""Continues a text, one token at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.data import DataInfo
from trainer.data.text import chats, tokenizers
from trainer.models.hf.stopping import stop_tokens
from trainer.training.decoding import NextLogits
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

    def __init__(self, info: DataInfo, whose: str) -> None:
        if info.pad_token is not None or info.labels:
            raise InputError(f"{whose} trains no causal language model, so it cannot continue text")
        if not info.tokenizer or not info.shape:
            raise InputError(
                f"{whose} was trained without a tokenizer; token files need data.tokenizer"
            )
        self.tokenizer = tokenizers.restore(info.tokenizer)
        self.stop_tokens = stop_tokens(self.tokenizer)
        self.is_chat = info.has_chats
        self.context = info.shape[0]

    def encode(self, prompt: str) -> list[int]:
        """The tokens that a continuation of `prompt` starts from."""
        text = chats.question(self.tokenizer, prompt) if self._is_question(prompt) else prompt
        # As in training, a chat has no opening but the one that its template writes.
        opening = () if self.is_chat or self.tokenizer.is_opened(text) else self.tokenizer.opening
        return [*opening, *self.tokenizer.encode(text).tolist()]

    def generate(
        self,
        next_logits: NextLogits,
        window: int,
        prompt: str,
        sampling: Sampling,
        agree: Callable[[int], int] = int,
    ) -> str:
        """Returns `prompt` and its continuation, or in a chat the answer alone.

        The model sees the last `window` tokens. Several ranks `agree` on each token they draw.
        """
        token_ids = self.encode(prompt)
        # What was added to the prompt is not shown.
        hidden = len(token_ids)
        if not self._is_question(prompt):
            hidden -= len(self.tokenizer.encode(prompt))
        generator = torch.Generator().manual_seed(sampling.seed % 2**63)
        for _ in range(sampling.tokens):
            logits = next_logits(token_ids[-window:])[: self.tokenizer.vocab_size]
            token = agree(_draw(logits, sampling, generator))
            if token in self.stop_tokens:
                break
            token_ids.append(token)
        return self.tokenizer.decode(token_ids[hidden:])

    def _is_question(self, prompt: str) -> bool:
        """Whether it needs the chat template. One that ends a turn is written out already."""
        tokens = self.tokenizer.encode(prompt).tolist()
        return self.is_chat and bool(tokens) and set(tokens).isdisjoint(self.stop_tokens)


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    logits = logits.double().cpu().nan_to_num()
    if not sampling.temperature:
        return int(logits.argmax())
    best = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    odds = ((best.values - best.values[0]) / sampling.temperature).softmax(0)
    return int(best.indices[torch.multinomial(odds, 1, generator=generator)])
