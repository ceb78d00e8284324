"""Makes batches of audio and transcripts, for an encoder-decoder such as Whisper."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.data import IGNORE
from trainer.data.media.items import AUDIO
from trainer.data.media.processor import Processor
from trainer.data.media.stored import Examples
from trainer.data.remote import ahead


def labels_of(processor: Processor, text: str, start_token: int | None) -> list[int]:
    """The tokens that the decoder is to write. The model puts its `start_token` before them."""
    tokens = processor.whole.tokenizer(text)["input_ids"]
    tokens = tokens[1:] if tokens[:1] == [start_token] else tokens
    return tokens if tuple(tokens[-1:]) == processor.closing else [*tokens, *processor.closing]


@dataclass(frozen=True)
class SpeechSource:
    """A `Source` whose inputs are what the feature extractor gives, with the model's labels."""

    examples: Examples
    processor: Processor
    context: int
    start_token: int | None

    remote_ranges = ahead.forwarded("examples")

    def __len__(self) -> int:
        return len(self.examples)

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """All count as full, since most of the work is the encoder's."""
        return np.full(len(indices), self.context)

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Tensor]:
        """The samples at `indices`, with their labels padded to the longest."""
        processor = self.processor
        examples = [self.examples.decoded(index, processor.rate) for index in indices.tolist()]
        inputs = processor.extractor(
            [example.media[AUDIO][0] for example in examples],
            sampling_rate=processor.rate,
            padding="max_length" if processor.window else "longest",
            return_tensors="pt",
        )
        rows = (labels_of(processor, one.texts[0][0], self.start_token) for one in examples)
        labels = [torch.tensor(row[: self.context]) for row in rows]
        targets = pad_sequence(labels, batch_first=True, padding_value=IGNORE)
        # With those it also runs where it gets no labels: in the planner, or under a user's loss.
        return dict(inputs, decoder_labels=targets.clone()), targets

    def trimmed(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> tuple[Any, Tensor]:
        """As `batch`, which pads no further than it has to."""
        return self.batch(indices, seed, 0)
