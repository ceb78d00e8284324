"""Makes batches for encoders, classifiers and sequence-to-sequence models, with their masks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.data import IGNORE, Data, LoadContext, auto_classes
from trainer.data.remote import ahead
from trainer.data.text import tokenizers
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed

# BERT's recipe: this share of the tokens is predicted. Of those, most are hidden and some swapped.
_PREDICTED = 0.15
_HIDDEN = 0.8
_SWAPPED = 0.1


class Example(NamedTuple):
    """One sample without padding. Its `labels` are empty if they are still to be drawn."""

    tokens: np.ndarray
    token_types: np.ndarray
    labels: np.ndarray


class Examples(Protocol):
    """A split of examples, with random access."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """The number of tokens in each example's input."""


@dataclass(frozen=True)
class Masker:
    """Draws the tokens that a masked language model is to predict."""

    mask_token: int
    special_tokens: list[int]
    vocab_size: int

    @classmethod
    def of(cls, tokenizer: Any) -> "Masker":
        """The masker for a tokenizer, which has to have a mask token."""
        library: Any = getattr(tokenizer, "library", None)
        if getattr(library, "mask_token_id", None) is None:
            raise InputError(f"{auto_classes.MASKED} needs a data.tokenizer with a mask token")
        return cls(library.mask_token_id, library.all_special_ids, tokenizer.limit)

    def __call__(self, example: Example, seed: int) -> Example:
        tokens = example.tokens
        draw = np.random.RandomState(seed % 2**32)  # Its numbers are the same in every NumPy.
        chance, fate = draw.random_sample((2, len(tokens)))
        predicted = (chance < _PREDICTED) & ~np.isin(tokens, self.special_tokens)
        shown = np.select(
            [~predicted, fate < _HIDDEN, fate < _HIDDEN + _SWAPPED],
            [tokens, self.mask_token, draw.randint(self.vocab_size, size=len(tokens))],
            tokens,
        )
        return Example(shown, example.token_types, np.where(predicted, tokens, IGNORE))


@dataclass(frozen=True)
class LabelledSource:
    """A `Source` whose inputs are the keyword arguments of a Hugging Face model."""

    examples: Examples
    auto_class: str
    context: int
    pad_token: int
    with_token_types: bool = False
    masker: Masker | None = None

    remote_ranges = ahead.forwarded("examples")

    def __len__(self) -> int:
        return len(self.examples)

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """The number of tokens in each sample's input."""
        return self.examples.lengths(indices)

    def mean_tokens(self) -> float:
        """The mean length of up to 10,000 evenly spread samples."""
        spread = np.linspace(0, len(self) - 1, min(len(self), 10_000)).astype(np.int64)
        return float(self.examples.lengths(spread).mean())

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Tensor]:
        """The samples at `indices`, padded to the context."""
        return self._load(indices, seed, position + np.arange(len(indices)), self.context)

    def trimmed(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> tuple[Any, Tensor]:
        """The samples at `indices` and at these stream `positions`, padded to their longest."""
        return self._load(indices, seed, positions, None)

    def _load(
        self, indices: np.ndarray, seed: int, positions: np.ndarray, width: int | None
    ) -> tuple[Any, Tensor]:
        examples = [self.examples[index] for index in indices.tolist()]
        if self.masker:
            seeds = (derive_seed(seed, "sample", position) for position in positions.tolist())
            examples = list(map(self.masker, examples, seeds))
        tokens, token_types, labels = zip(*examples, strict=True)
        padded: Callable[..., Tensor] = functools.partial(_padded, width=width)
        inputs = {
            "input_ids": padded(tokens, self.pad_token),
            "attention_mask": padded(list(map(np.ones_like, tokens)), 0),
        }
        if self.with_token_types:
            inputs["token_type_ids"] = padded(token_types, 0)
        if self.auto_class == auto_classes.SEQUENCES:
            targets = torch.from_numpy(np.stack(labels))
            return inputs, targets if targets.is_floating_point() else targets[:, 0]
        targets = padded(labels, IGNORE)
        if self.auto_class == auto_classes.SEQ2SEQ:  # The model knows how it shifts them.
            inputs["decoder_labels"] = targets.clone()
        return inputs, targets


def _padded(rows: list[np.ndarray], value: int, width: int | None) -> Tensor:
    padded = np.full((len(rows), width or max(map(len, rows))), value, np.int64)
    for row, values in zip(padded, rows, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(padded)


def pad_token(load_context: LoadContext, tokenizer: Any) -> int:
    """The model's padding token, else the tokenizer's, else its end of text."""
    assert load_context.head
    library = getattr(tokenizer, "library", None)
    tokens = (getattr(library, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next(token for token in (load_context.head.pad_token, *tokens, 0) if token is not None)


@dataclass(frozen=True)
class _Windows:
    """Presents the samples of running text as examples without labels."""

    sequences: Any

    remote_ranges = ahead.forwarded("sequences")

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Example:
        indices = np.array([index])
        inputs, _ = self.sequences.batch(indices, 0, 0)
        tokens = inputs[0, : self.lengths(indices)[0]].numpy()
        return Example(tokens, np.zeros_like(tokens), tokens[:0])

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self.sequences.lengths(indices, 0)


def for_masked_model(data: Data, load_context: LoadContext) -> Data:
    """Turns the samples of text or token files into those of a masked language model."""
    tokenizer = tokenizers.restore(data.info.tokenizer) if data.info.tokenizer else None
    padding = pad_token(load_context, tokenizer)
    masker = Masker.of(tokenizer)

    def masked(source: Any) -> LabelledSource:
        context = load_context.context
        return LabelledSource(
            _Windows(source), auto_classes.MASKED, context, padding, False, masker
        )

    return replace(
        data,
        train=masked(data.train),
        val=masked(data.val) if data.val else None,
        info=replace(data.info, pad_token=padding),
        targets_per_sample=None,
        is_text=False,
    )
