"""Makes batches of chats with media, in which only the answers are targets."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from trainer.data import IGNORE
from trainer.data.broken import BrokenRecord, first_few
from trainer.data.media import items
from trainer.data.media.items import AUDIO, IMAGE
from trainer.data.media.processor import MARKS, Processor
from trainer.data.media.stored import Example, Examples, naming
from trainer.data.remote import ahead

# The size of a blank image that stands in for a real one.
_BLANK = (64, 64)


@dataclass(frozen=True)
class ChatSource:
    """A `Source` whose inputs are what the processor gives, with the next tokens as targets."""

    examples: Examples
    processor: Processor
    context: int
    # The kinds of media that the split has.
    kinds: frozenset[str]

    remote_ranges = ahead.forwarded("examples")

    def __len__(self) -> int:
        return len(self.examples)

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """About how many tokens each sample has."""
        return self.examples.sizes(indices).tokens.clip(max=self.context)

    def sure_kinds(self, indices: np.ndarray) -> frozenset[str]:
        """The kinds of media that these samples have, also after the context has cut them."""
        # The margin is for lengths that are estimates.
        return self.examples.kinds(indices[self.examples.sizes(indices).tokens < self.context / 2])

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Tensor]:
        """The samples at `indices`, in a batch that runs each of the model's towers."""
        return self.reaching(indices, self.kinds)

    def reaching(self, indices: np.ndarray, kinds: Collection[str]) -> tuple[Any, Tensor]:
        """The samples, padded to their longest.

        If they lack any of the `kinds`, one more row has blank media of those, and no target.
        """
        examples = [self.examples.decoded(i, self.processor.rate) for i in indices.tolist()]
        inputs = self._inputs(examples, kinds)
        rows = zip(examples, inputs["input_ids"].numpy(), strict=False)
        answers = [self._answers(example, tokens) for example, tokens in rows]
        if inputs["input_ids"].shape[1] > self.context:
            # An answer has no media, so a cut inside or right behind one leaves all of them whole.
            answers = [[span for span in one if span.start < self.context] for one in answers]
            examples = list(map(self._up_to, examples, map(len, answers)))
            inputs = self._inputs(examples, kinds, self.context)
        tokens = inputs["input_ids"]
        labels = torch.full_like(tokens, IGNORE)
        for row, spans in enumerate(answers):
            for span in spans:
                labels[row, span] = tokens[row, span]
        labels[:, 0] = labels[:, self.context :] = IGNORE
        return inputs, labels.roll(-1, 1)

    def _inputs(self, examples: list[Example], kinds: Collection[str], limit: int = 0) -> Any:
        texts = ["".join(text for text, _ in example.texts) for example in examples]
        media = [example.media for example in examples]
        with naming(first_few(list(dict.fromkeys(example.place for example in examples)))):
            lacking = sorted(kind for kind in kinds if not any(one.get(kind) for one in media))
            if lacking or not examples:
                question = {"role": "user", "content": "".join(MARKS[kind] for kind in lacking)}
                texts.append(self.processor.chat([question], True, {}))
                sizes = {IMAGE: _BLANK, AUDIO: (self.processor.rate,)}
                media.append({kind: [items.blank(kind, sizes[kind])] for kind in lacking})
                if limit:  # The blank media must stay whole too.
                    limit = max(limit, self.processor(texts[-1:], media[-1:])["input_ids"].shape[1])
            return self.processor(texts, media, limit)

    def _answers(self, example: Example, tokens: np.ndarray) -> list[slice]:
        """Where the answers are among the `tokens` that the processor has made.

        It has only expanded the placeholders. So if an answer's tokens are their n-th occurrence
        in the plain text, they are also the n-th here.
        """
        (runs,) = self.processor.encode_joined([example.texts])
        plain = np.concatenate([run for run, _ in runs])
        starts = itertools.accumulate((len(run) for run, _ in runs), initial=0)
        spans = []
        for (run, learn), start in zip(runs, starts, strict=False):
            if learn:
                before, after = (_occurrences(run, among) for among in (plain, tokens))
                with naming(example.place):
                    if len(after) < len(before):
                        raise BrokenRecord("the model's processor rewrites an answer")
                first = after[before.index(start)]
                spans.append(slice(first, first + len(run)))
        return spans

    def _up_to(self, example: Example, answers: int) -> Example:
        """The example's first few answers, with only the media before them."""
        runs = [list(run) for _, run in itertools.groupby(example.texts, lambda one: one[1])]
        texts = list(itertools.chain(*runs[: 2 * answers])) or [(".", False)]
        whole = "".join(text for text, _ in texts)
        media = {
            kind: given[: whole.count(self.processor.placeholders[kind])]
            for kind, given in example.media.items()
        }
        return Example(example.place, texts, media)


def _occurrences(run: np.ndarray, tokens: np.ndarray) -> list[int]:
    windows = sliding_window_view(tokens, min(len(run), len(tokens)))
    candidates = np.flatnonzero(windows[:, 0] == run[0]).tolist()
    return [start for start in candidates if np.array_equal(windows[start], run)]
