"""Cuts each global batch into this rank's micro-batches, and brings them to its device."""

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from trainer.data import Source
from trainer.data.batching.boundaries import Boundaries
from trainer.data.batching.order import EvenSubset, SampleOrder
from trainer.data.batching.workers import Forks
from trainer.data.remote import ahead
from trainer.data.remote.node_cache import Range
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed
from trainer.utils.signals import heed_only_the_parent

_LARGEST_BY_VALUE = 1 << 20

# For each group of samples that a rank loads: their indices, and whatever else its loader needs.
Plan = list[tuple[Any, ...]]


class NormGroups(NamedTuple):
    """Each `size` consecutive samples go through the model together, on a `team` of ranks."""

    size: int
    team: int
    # The smallest micro-batch that any team could do with.
    least_micro_batch: int


@dataclass(frozen=True)
class BatchSplit:
    """How a strategy wants its batches: as one of `ranks` data-parallel ranks."""

    rank: int
    ranks: int
    micro_batch: int
    # For a pipeline: always this many micro-batches, each padded to `micro_batch` samples.
    passes: int | None = None
    groups: NormGroups | None = None
    # Under context parallelism: gives this rank's sequence shard of a micro-batch.
    cut: Callable[["MicroBatch"], "MicroBatch"] | None = None

    @property
    def capacity(self) -> int:
        """The most samples in a batch for which no rank needs an extra pass."""
        size, team, *_ = self.groups or (self.micro_batch, 1)
        return self.ranks // team * size * (self.passes or 1)

    def ranges(self, samples: int) -> list[range]:
        """The samples of each of this rank's micro-batches, in a global batch of `samples`.

        Every rank gets equally many micro-batches, so some may be empty.
        """
        passes = self.passes or math.ceil(samples / self.capacity)
        if not self.groups:
            return _divide(_divide(range(samples), self.ranks)[self.rank], passes)
        size, members, _ = self.groups
        team, member = divmod(self.rank, members)
        firsts = [*_divide(range(0, samples, size), self.ranks // members), range(0)][team]
        parts = [_divide(range(samples)[first:][:size], members)[member] for first in firsts]
        return parts + [range(0)] * (passes - len(parts))


def _divide(whole: range, parts: int) -> list[range]:
    size, larger = divmod(len(whole), parts)
    edges = [part * size + min(part, larger) for part in range(parts + 1)]
    return [whole[start:stop] for start, stop in itertools.pairwise(edges)]


@dataclass(frozen=True)
class MicroBatch:
    """The inputs and targets of one forward pass on one rank."""

    inputs: Any
    targets: Any
    # 0 marks a filler: it keeps this rank in step with the others and counts for nothing.
    samples: int
    # The number of targets that the loss counts.
    count: float
    # The seed for dropout.
    seed: int
    # Where it begins in the stream, if its samples are consecutive.
    position: int = 0
    # If samples were added as padding: how many rows there are with those.
    padded: int = 0
    # Set if the model has to keep the documents in `inputs` apart.
    boundaries: Boundaries | None = None
    # Set if `targets` are only those at these places of the flattened inputs.
    scored: Tensor | None = None
    # In a pipeline of flat sequences: the tokens that each transfer between stages is padded to.
    padded_length: int | None = None
    # Set if `inputs` are a sequence shard of samples of this shape, while `targets` are whole.
    full_shape: tuple[int, int] | None = None
    non_padding_mask: Tensor | None = None

    @property
    def tokens(self) -> Tensor:
        """A language model's input tokens, which may come with media."""
        return self.inputs["input_ids"] if isinstance(self.inputs, dict) else self.inputs

    def without_padding(self, tensors: Any) -> Any:
        """Cuts the samples that were added as padding off each of the `tensors`."""
        if not (self.padded and self.samples):
            return tensors
        return tree_map_only(Tensor, lambda t: t[: self.samples] if t.ndim else t, tensors)

    def map(self, function: Callable[[Tensor], Tensor]) -> "MicroBatch":
        """A copy with `function` applied to each of its tensors."""
        tensors = {
            key: getattr(self, key) for key in ("inputs", "targets", "scored", "non_padding_mask")
        }
        boundaries = self.boundaries and self.boundaries.map(function)
        return replace(self, **tree_map_only(Tensor, function, tensors), boundaries=boundaries)


@dataclass(frozen=True)
class Batch:
    """This rank's share of one global batch."""

    micro_batches: list[MicroBatch]
    # Targets on all ranks, where that is known without asking them.
    global_count: int | None
    # The stream position at which the next batch starts.
    stop: int

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """A copy with `function` applied to each tensor of each micro-batch."""
        return replace(self, micro_batches=[micro.map(function) for micro in self.micro_batches])

    def pin_memory(self) -> "Batch":
        """A copy in pinned memory. DataLoader's pinning thread calls it."""
        return self.map(Tensor.pin_memory)


@dataclass
class Loader:
    """Loads this rank's batches of one split. Without an `order` it does not shuffle."""

    source: Source
    order: SampleOrder | EvenSubset | None
    batch_split: BatchSplit
    count: Callable[[Any], float]
    seed: int
    device: torch.device
    workers: int = 0
    targets_per_sample: int | None = None
    input_shapes: list[list[int]] | None = None
    # How many batches it may ask the source about, from the one that it loads, if not any.
    horizon: int | None = None

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        """The batches of `size` samples from stream position `start` up to `stop`."""
        dataset = _BatchDataset(self, range(start, stop, size))
        batches: Iterable[Any] = map(dataset.__getitem__, range(len(dataset)))
        if self.workers:
            batches = DataLoader(
                dataset,
                batch_size=None,
                num_workers=self.workers,
                pin_memory=self.device.type == "cuda",
                worker_init_fn=heed_only_the_parent,
                multiprocessing_context=Forks(),
            )
        return self.on_device(map(_received, batches))

    def trained(self, batch: Batch) -> None:
        """Hears that the step on `batch` has been taken. Later ones may have been loaded."""

    def eval_batches(self, most: int | None, size: int) -> Iterator[Batch]:
        """The batches of an evaluation: each sample once, or `most` of them, spread over all."""
        count = min(len(self.source), most or len(self.source))
        order = EvenSubset(len(self.source), count) if count < len(self.source) else None
        return replace(self, order=order).batches(0, count, size)

    def on_device(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Takes this rank's sequence shard of each batch, and prefetches it to the GPU."""
        if cut := self.batch_split.cut:
            batches = (replace(b, micro_batches=list(map(cut, b.micro_batches))) for b in batches)
        return _prefetch(batches, self.device) if self.device.type == "cuda" else batches

    def batch(self, start: int, stop: int, plan: Plan | None = None) -> Batch:
        """Loads this rank's share of the samples at stream positions `start` to `stop`."""
        micro_batches = list(itertools.starmap(self.load, plan or self.plan(start, stop)))
        total = self.targets_per_sample and (stop - start) * self.targets_per_sample
        return Batch(micro_batches, total, stop)

    def plan(self, start: int, stop: int) -> Plan:
        """The arguments of `load` for each of this rank's micro-batches."""
        plan: Plan = []
        for part in self.batch_split.ranges(stop - start):
            # A filler has two samples where it can, because batch norm refuses one.
            rows = part or range(min(2, stop - start, self.batch_split.micro_batch))
            first = start + rows.start
            plan.append((self.indices(first, start + rows.stop), len(part), first))
        return plan

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The source's samples at stream positions `start` to `stop`."""
        return self.order.indices(start, stop) if self.order else np.arange(start, stop)

    def load(self, indices: np.ndarray, samples: int, first: int) -> MicroBatch:
        """Loads one micro-batch from stream position `first` on, of which `samples` count."""
        tensors = self.source.batch(indices, self.seed, first)
        return self.micro_batch(tensors, samples, len(indices), first)

    def micro_batch(
        self, tensors: tuple[Any, Any], samples: int, rows: int, first: int
    ) -> MicroBatch:
        """Wraps loaded `tensors` as a `MicroBatch`, padded if a pipeline needs that.

        They hold `rows` samples, of which `samples` count, from stream position `first` on.
        """
        inputs, targets = tensors
        if self.targets_per_sample:
            count: float = samples * self.targets_per_sample
        else:
            count = self.count(targets) if samples else 0
        micro = MicroBatch(
            inputs, targets, samples, count, derive_seed(self.seed, "dropout", first), first
        )
        return self._padded(micro, rows) if self.batch_split.passes else micro

    def _padded(self, micro: MicroBatch, rows: int) -> MicroBatch:
        """Pads a micro-batch to full size by repeating its own samples.

        Pipeline stages learn the shape of what they receive only once.
        """
        if rows < self.batch_split.micro_batch:
            repeated = torch.arange(self.batch_split.micro_batch) % rows
            micro = replace(micro.map(lambda tensor: tensor[repeated]), padded=len(repeated))
        shapes = sample_shapes(micro.inputs)
        if self.input_shapes not in (None, shapes):
            raise InputError(
                f"a pipeline needs inputs of one shape, not {self.input_shapes} and {shapes}; "
                "pad every sample to the same length"
            )
        return micro


def sample_shapes(inputs: Any) -> list[list[int]]:
    """The shape of each tensor in `inputs`, without the batch dimension."""
    return [list(leaf.shape[1:]) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


class _BatchDataset(torch.utils.data.Dataset[Batch | bytes | InputError]):
    """A data set whose items are whole batches, for DataLoader's workers to load."""

    def __init__(self, loader: Loader, starts: range) -> None:
        self.loader = loader
        self.starts = starts
        self._ranges_of = ahead.ranges_of(loader.source)
        self._window = ahead.Window(self._ranges)
        # Those of the batches whose ranges have been requested.
        self._plans: dict[int, Plan] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Batch | bytes | InputError:
        try:
            if not self._ranges_of:
                return self.loader.batch(*self._span(index))
            # DataLoader deals the batches out to its workers in turn.
            mine = range(index, len(self), self.loader.workers or 1)[: self.loader.horizon]
            with ahead.using(self._window.advance(mine)):
                batch = self.loader.batch(*self._span(index), self._plans.pop(index))
        except InputError as error:  # DataLoader would put a traceback into its message.
            return error
        # To get a tensor in shared memory, the rank talks to the worker, whose requests keep it
        # waiting for milliseconds. With a GPU, the thread that pins the batch does that.
        inputs = tree_leaves([micro.inputs for micro in batch.micro_batches])
        is_small = sum(getattr(leaf, "nbytes", 0) for leaf in inputs) < _LARGEST_BY_VALUE
        by_value = is_small and self.loader.workers and self.loader.device.type == "cpu"
        return pickle.dumps(batch) if by_value else batch

    def _span(self, index: int) -> tuple[int, int]:
        start = self.starts[index]
        return start, min(start + self.starts.step, self.starts.stop)

    def _ranges(self, index: int) -> list[Range]:
        assert self._ranges_of
        plan = self._plans[index] = self.loader.plan(*self._span(index))
        parts = (indices for indices, *_ in plan if len(indices))
        return [one for indices in parts for one in self._ranges_of(indices, self.loader.seed)]


def _received(batch: Batch | bytes | InputError) -> Batch:
    if isinstance(batch, InputError):
        raise batch
    return pickle.loads(batch) if isinstance(batch, bytes) else batch


def _prefetch(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copies batches to the GPU on a side stream.

    The host runs ahead, so a copy overlaps the step before it.
    """
    side = torch.cuda.Stream(device)
    for batch in batches:
        main = torch.cuda.current_stream(device)

        def copy(tensor: Tensor, main: torch.cuda.Stream = main) -> Tensor:
            if not tensor.is_cpu:
                return tensor.to(device)
            with torch.cuda.stream(side):
                moved = tensor.pin_memory().to(device, non_blocking=True)
            moved.record_stream(main)
            return moved

        moved_batch = batch.map(copy)
        main.wait_stream(side)
        yield moved_batch
