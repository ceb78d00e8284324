"""Loaders for samples of unequal lengths, and for samples that hold several documents."""

import abc
import itertools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data import IGNORE, TokenSource
from trainer.data.batching import balance
from trainer.data.batching.boundaries import Boundaries
from trainer.data.batching.loader import Batch, Loader, MicroBatch, Plan
from trainer.utils.seeds import derive_seed

# A rank's share of an evaluation's batch. With few samples there is little to balance.
_EVAL_SAMPLES = 32
# As rows, the documents of packed samples take this many passes in place of one.
_PASSES_FOR_DOCUMENTS = 4

# The inputs and the targets of one document.
_Document = tuple[Tensor, Tensor]


@dataclass
class BalancedLoader(Loader, abc.ABC):
    """Divides each global batch among ranks and passes by the lengths of its samples."""

    as_rows: ClassVar[bool]
    source: TokenSource
    _: KW_ONLY
    limits: balance.PassLimits
    context: int
    # What the number of tokens in a flat pass, or in a row, has to be a multiple of.
    multiple: int = 1
    # Whether a sample may hold several documents, and whether only targets get logits.
    packed: bool = False
    selects_targets: bool = False

    def eval_batches(self, most: int | None, size: int) -> Iterator[Batch]:
        """The batches of an evaluation, each of at least `size` samples."""
        split = self.batch_split
        larger = size if split.passes else max(size, _EVAL_SAMPLES * split.ranks)
        return super().eval_batches(most, larger)

    def batch(self, start: int, stop: int, plan: Plan | None = None) -> Batch:
        """Loads this rank's share of the samples at stream positions `start` to `stop`."""
        rank = self.batch_split.rank
        micro_batches: list[MicroBatch] = []
        for indices, positions in plan or self.plan(start, stop):
            for micro in self.passes(indices, positions):
                seed = derive_seed(self.seed, "dropout", start, rank, len(micro_batches))
                micro_batches.append(replace(micro, seed=seed))
        return Batch(micro_batches, None, stop)

    def plan(self, start: int, stop: int) -> Plan:
        """The arguments of `passes` for each of this rank's groups of samples."""
        split = self.batch_split
        indices = self.indices(start, stop)
        lengths = self.source.lengths(indices, self.seed)
        groups = balance.plan(lengths, split.ranks, self.limits, split.passes, self.as_rows)
        return [(indices[one], start + np.array(one, np.int64)) for one in groups[split.rank]]

    @abc.abstractmethod
    def passes(self, indices: np.ndarray, positions: np.ndarray) -> list[MicroBatch]:
        """Loads one group of the plan, which may be empty, as a fixed number of micro-batches."""

    def documents(self, indices: np.ndarray) -> list[_Document]:
        """The samples' documents, each up to its last target. What follows that teaches nothing."""
        if not len(indices):
            return []
        inputs, targets = (rows.flatten() for rows in self.source.batch(indices, self.seed, 0))
        starts = np.flatnonzero(self.source.document_starts(indices, self.seed))
        learnt = np.flatnonzero(targets.numpy() != IGNORE)
        # How many targets come before each document, and before the end.
        before = [*learnt.searchsorted(starts).tolist(), len(learnt)]
        return [
            (inputs[start : learnt[last - 1] + 1], targets[start : learnt[last - 1] + 1])
            for start, (first, last) in zip(starts, itertools.pairwise(before), strict=True)
            if last > first
        ]

    def of_tokens(self, inputs: Any, targets: Tensor, documents: int) -> MicroBatch:
        """Wraps tokens and their targets, and picks out the positions that need logits."""
        micro = MicroBatch(inputs, targets, documents, self.count(targets), seed=0)
        if not self.selects_targets:
            return micro
        counted = targets.flatten() != IGNORE
        # Positions without a target come last, and fill up to the multiple.
        scored = counted.logical_not().argsort(stable=True)
        scored = scored[: _rounded_up(int(micro.count), self.multiple)]
        return replace(micro, targets=targets.flatten()[scored][None], scored=scored)


class FlatLoader(BalancedLoader):
    """Gives the documents of a micro-batch as one sequence `[1, tokens]`, with their boundaries."""

    as_rows = False

    def passes(self, indices: np.ndarray, positions: np.ndarray) -> list[MicroBatch]:
        """Joins the samples' documents, and fills up to the multiple with tokens that are idle."""
        documents = self.documents(indices)
        tokens = sum(len(inputs) for inputs, _ in documents)
        idle = _rounded_up(tokens, self.multiple) - tokens
        fillers = [_idle(min(self.context, left)) for left in range(idle, 0, -self.context)]
        inputs, targets = zip(*documents, *fillers, strict=True)
        micro = self.of_tokens(torch.cat(inputs)[None], torch.cat(targets)[None], len(documents))
        boundaries = Boundaries.of(np.array(list(map(len, inputs))), 1, self.context)
        split = self.batch_split
        length = _rounded_up(split.micro_batch * self.context, self.multiple)
        return [
            replace(micro, boundaries=boundaries, padded_length=length if split.passes else None)
        ]


class RowsLoader(BalancedLoader):
    """Gives each document a row of its own, padded to the longest of a few of like length."""

    as_rows = True

    def passes(self, indices: np.ndarray, positions: np.ndarray) -> list[MicroBatch]:
        """Makes rows of the samples' documents."""
        documents = self.documents(indices)
        lengths = np.array([len(inputs) for inputs, _ in documents], np.int64)
        count = _PASSES_FOR_DOCUMENTS if self.packed else 1
        micro_batches = []
        for group in balance.by_length(lengths, count, len(documents)):
            inputs, targets = zip(*[documents[n] for n in group] or [_idle(1)], strict=True)
            # Some models treat a single token differently, or refuse it.
            width = min(self.context, _rounded_up(max(2, *map(len, inputs)), self.multiple))
            rows = (_as_rows(inputs, width, 0), _as_rows(targets, width, IGNORE))
            micro_batches.append(self.of_tokens(*rows, len(group)))
        return micro_batches


class LabelledLoader(BalancedLoader):
    """Groups samples by length for a source that pads them itself, and masks its padding."""

    as_rows = True
    source: Any

    def passes(self, indices: np.ndarray, positions: np.ndarray) -> list[MicroBatch]:
        """Loads the samples, padded to their longest. A filler is the source's first sample."""
        samples = len(indices)
        if not samples:
            indices = positions = np.zeros(1, np.int64)
        inputs, targets = self.source.trimmed(indices, self.seed, positions)
        return [MicroBatch(inputs, targets, samples, self.count(targets) if samples else 0, 0)]


@dataclass
class MediaLoader(BalancedLoader):
    """Groups chats with media by length.

    ZeRO steps all weights or none. For one curve under all engines, each step therefore runs each
    tower, on blank media if need be, and a tower that no record has used gets a gradient of 0.
    """

    as_rows = True
    source: Any
    # Whether even each pass has to, as under ZeRO.
    in_each_pass: bool = False
    # The kinds of media that the next pass has to make up for.
    _wanted: frozenset[str] = frozenset()

    def batch(self, start: int, stop: int, plan: Plan | None = None) -> Batch:
        """Loads this rank's share. Rank 0 makes up for what the whole batch lacks."""
        if self.batch_split.rank == 0:
            self._wanted = self.source.kinds - self.source.sure_kinds(self.indices(start, stop))
        return super().batch(start, stop, plan)

    def passes(self, indices: np.ndarray, positions: np.ndarray) -> list[MicroBatch]:
        """Loads the samples, padded to their longest. A filler is a question without an answer."""
        kinds = self.source.kinds if self.in_each_pass else self._wanted
        inputs, targets = self.source.reaching(indices, kinds)
        self._wanted = frozenset()
        return [self.of_tokens(inputs, targets, len(indices))]


class BoundariesLoader(Loader):
    """Keeps the padded samples that a user's task expects, and adds their documents' boundaries."""

    source: TokenSource

    def load(self, indices: np.ndarray, samples: int, first: int) -> MicroBatch:
        """Loads one micro-batch, with the boundaries of all its rows."""
        micro = super().load(indices, samples, first)
        rows, context = micro.inputs.shape
        # A pipeline's micro-batch is filled up with its own samples.
        starts = self.source.document_starts(indices, self.seed)[np.arange(rows) % len(indices)]
        lengths = np.diff(np.flatnonzero(starts), append=starts.size)
        return replace(micro, boundaries=Boundaries.of(lengths, rows, context))


def _as_rows(documents: tuple[Tensor, ...], width: int, value: int) -> Tensor:
    return torch.stack([F.pad(one, (0, width - len(one)), value=value) for one in documents])


def _idle(length: int) -> _Document:
    return torch.zeros(length, dtype=torch.long), torch.full((length,), IGNORE)


def _rounded_up(count: int, multiple: int) -> int:
    """The least multiple that holds `count`, and is not 0."""
    return max(1, -(-count // multiple)) * multiple
