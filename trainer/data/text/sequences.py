"""Cuts a stream of tokens into samples."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from trainer.config.schema.data import SequenceConfig
from trainer.data import IGNORE, Data, DataInfo, holdout
from trainer.data.remote.ahead import RangesOf
from trainer.data.text.stream import FileArray, Stream
from trainer.utils import urls
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Sequences:
    """A `Source` of adjacent windows of the tokens `start` to `stop`.

    Windows overlap by one token, so that each token but the first is a target.
    """

    tokens: Stream
    # 1 for each token to learn, if not all are.
    mask: Stream | None
    context: int
    start: int
    stop: int
    pad_last: bool = False
    # To keep documents apart: each shard's edges between them, or the token that ends each one.
    document_edges: tuple[FileArray, ...] = ()
    closing_token: int | None = None

    @property
    def has_documents(self) -> bool:
        """Whether the documents of a sample are kept apart."""
        return bool(self.document_edges) or self.closing_token is not None

    @property
    def remote_ranges(self) -> RangesOf | None:
        """What `batch` reads of a store, if the tokens lie in one."""
        if not self.tokens.is_remote:
            return None
        return lambda indices, _: self.tokens.ranges(self.spans(indices)[0], self.context + 1)

    def __len__(self) -> int:
        whole, rest = divmod(max(0, self.stop - self.start - 1), self.context)
        return whole + 1 if self.pad_last and rest > 0 else whole

    def mean_tokens(self) -> float:
        """The mean number of tokens in a sample's input, without its padding."""
        return self.context

    def spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each sample starts, and how many tokens it could take."""
        starts = self.start + indices * self.context
        return starts, self.stop - starts

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Tensor, Tensor]:
        """The inputs, and the targets one token on. Padding and masked targets are `IGNORE`."""
        starts, lengths = self.spans(indices)
        rows = self.tokens.rows(starts, self.context + 1)
        inputs = rows[:, :-1].copy()
        targets = rows[:, 1:].copy()
        if lengths.min() <= self.context:
            padding = np.arange(self.context + 1) >= lengths[:, None]
            inputs[padding[:, :-1]] = 0
            targets[padding[:, 1:]] = IGNORE
        if self.mask:
            targets[self.mask.rows(starts, self.context + 1)[:, 1:] == 0] = IGNORE
        if self.has_documents:  # By itself, a document does not predict the next one.
            targets[self._begins_a_document(starts)[:, 1:]] = IGNORE
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """How many of each sample's tokens are followed by another."""
        _, lengths = self.spans(indices)
        return (lengths - 1).clip(1, self.context)

    def document_starts(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """For each token of each sample, whether it is kept apart from those before it."""
        starts, _ = self.spans(indices)
        return self._begins_a_document(starts)[:, :-1]

    def _begins_a_document(self, starts: np.ndarray) -> np.ndarray:
        """Marks the first token of each document, in `context + 1` tokens from each start."""
        width = self.context + 1
        marks = np.zeros((len(starts), width), bool)
        marks[:, 0] = True
        if self.closing_token is not None:
            # At the width of `batch`, so that a remote row is fetched once.
            marks[:, 1:] = self.tokens.rows(starts, width)[:, :-1] == self.closing_token
        if not self.document_edges:
            return marks
        shard_starts = self.tokens.edges[:-1]
        for row, start in zip(marks, starts.tolist(), strict=True):
            first, last = shard_starts.searchsorted([start, start + self.context], "right") - 1
            for number in range(first, last + 1):
                offset = int(start - shard_starts[number])
                row[self.document_edges[number].between(offset, offset + width) - offset] = True
        return marks


@dataclass(frozen=True)
class PaddedRows(Sequences):
    """A `Source` of the `rows` among all `stop`, each padded to the context.

    Each shard has a file of its rows' edges, which count from 0.
    """

    edges: tuple[FileArray, ...] = ()
    rows: holdout.Subset = field(kw_only=True)

    def __len__(self) -> int:
        return len(self.rows)

    def mean_tokens(self) -> float:
        """The mean unpadded length of up to 10,000 evenly spread rows, which bounds the time."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 10_000)).astype(np.int64)
        _, lengths = self.spans(rows)
        return float(np.minimum(lengths, self.context).mean())

    def spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each row starts in the stream of tokens, and how long it is."""
        firsts = np.cumsum([0, *(shard.length - 1 for shard in self.edges)])
        rows = self.rows[indices]
        numbers = firsts.searchsorted(rows, "right") - 1
        places = zip(numbers.tolist(), (rows - firsts[numbers]).tolist(), strict=True)
        spans = np.array([self.edges[number].read(row, row + 2) for number, row in places])
        starts = spans[:, 0]
        stops = spans[:, 1]
        return self.tokens.edges[numbers] + starts, stops - starts


def split(config: SequenceConfig, train: Sequences, val: Sequences | None, info: DataInfo) -> Data:
    """Makes `Data` of the samples. Without `val`, it holds out a part of `train`."""
    method = getattr(config, "val_from", None)
    if val is None and isinstance(train, PaddedRows):
        trained, held = holdout.divide(train.stop, config.val_fraction, method)
        train, val = replace(train, rows=trained), replace(train, rows=held)
        info.fingerprint += held.mark()
    elif val is None:
        if method not in (None, "end"):
            raise InputError(
                f"data.val_from={method} would cut through documents; "
                "remove it, or set data.packing=whole"
            )
        cut = int(train.stop * (1 - config.val_fraction))
        val = replace(train, start=cut)
        train = replace(train, stop=cut)
    elif config.val_fraction:  # The part that would be held out is trained on.
        info.fingerprint += " whole"
    if not len(train):
        raise InputError(
            f"data.path={urls.public(config.path)} is too short: it has {train.stop} training "
            f"tokens, and one sample needs {train.context + 1}; add text, or lower model.context"
        )
    val = replace(val, pad_last=True)
    all_are_targets = not (train.mask or train.has_documents or isinstance(train, PaddedRows))
    return Data(
        train,
        val if len(val) else None,
        info,
        train.context if all_are_targets else None,
        tokens_per_sample=train.mean_tokens(),
        is_text=True,
        has_documents=train.has_documents,
    )
