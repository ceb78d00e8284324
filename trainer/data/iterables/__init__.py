"""Users' iterable data sets, which have no length and no index."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from trainer.data import Data
from trainer.data.batching.collate import PROBE_BATCH_SIZE, collate
from trainer.data.batching.loader import Batch, Loader
from trainer.data.iterables.copies import private_copy
from trainer.data.iterables.cursor import Cursor
from trainer.data.iterables.stream import Stream
from trainer.distributed.world import World
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed


class IterableSource:
    """Presents an iterable data set as a `Source` of length 0, for `IterableLoader` to read.

    Nothing is read before `open`, and what that reads is kept for the first batch.
    """

    cursor: Cursor

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate = functools.partial(collate, dataset)
        # A sample to fill a batch where a rank has none. It may come from another rank.
        self.filler: list[Any] = []
        # A digest of each rank's first samples.
        self.digests: list[int] = []

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return 0

    def open(self, world: World, seed: int, training: bool) -> None:
        """Reads the first samples, and learns how the others' begin. All ranks call it together."""
        seed = derive_seed(seed, "train" if training else "val")
        with world.sync_errors():
            self.cursor = Cursor(self.dataset, seed, compare=training)
        found = world.all_gather_object((self.cursor.first_digest, self.cursor.first))
        self.digests = [digest for digest, _ in found]
        self.filler = next((first for _, first in found if first), [])

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """A batch of the filler sample, repeated, for trial passes."""
        if not self.digests:  # A plan has no ranks to open it with.
            self.filler = self.filler or Cursor(self.dataset, seed).first
        return self.collate(list(map(private_copy, self.filler * len(indices))))


def require_one_stream(data: Data, what: str) -> None:
    """Refuses `what`, a change of the batch size, if each rank reads a stream of its own."""
    if isinstance(data.train, IterableSource) and len(set(data.train.digests)) > 1:
        raise InputError(
            f"{what} would lose each rank's position in its own stream; let the data set give "
            "every rank the same samples, and Pitstop deals them out"
        )


def open_all(data: Data, world: World, seed: int) -> Data:
    """Opens the iterable data sets with `train.seed`, and drops an empty `val`.

    All ranks call it together.
    """
    for source in (data.train, *data.val_sets.values()):
        if isinstance(source, IterableSource):
            source.open(world, seed, training=source is data.train)
    if isinstance(data.val, IterableSource) and not data.val.filler:
        data = replace(data, val=None)
    for name, source in data.named_val.items():
        if isinstance(source, IterableSource) and not source.filler:
            raise InputError(f"the validation set {name} is empty")
    if isinstance(data.train, IterableSource):
        if not data.train.filler:
            raise InputError("the training data set is empty")
        inputs, _ = data.train.batch(np.zeros(PROBE_BATCH_SIZE), 0, 0)
        data.info.shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
    return data


@dataclass
class IterableLoader(Loader):
    """Loads batches from an iterable data set, of which each rank reads its own copy."""

    source: IterableSource

    def join(self, world: World) -> None:
        """Finds out whether the ranks read the same stream or each their own shard.

        All ranks call it together.
        """
        self._world = world
        owners = world.all_gather_object(self.batch_split.rank)
        digests = sorted(set(zip(owners, self.source.digests, strict=True)))
        if len(digests) > self.batch_split.ranks:
            raise InputError(
                "the data set gives other samples to the ranks of one tensor or pipeline group; "
                "let it give every rank the same, and Pitstop deals them out"
            )
        self.stream = Stream(self.source.cursor, self.batch_split.rank, [d for _, d in digests])

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        """The batches of `size` samples from stream position `start` up to `stop`."""
        share = self._share(size)
        return self.on_device(
            self._batch_of(self.stream.take(first, size, share), first, size)
            for first in range(start, stop, size)
        )

    def trained(self, batch: Batch) -> None:
        """Makes the end of `batch` the place that is saved."""
        self.stream.trained(batch.stop)

    def eval_batches(self, most: int | None, size: int) -> Iterator[Batch]:
        """The batches of one epoch, or of its first `most` samples, until all ranks run out."""

        def generate() -> Iterator[Batch]:
            is_shared = self.stream.is_shared
            left = most and math.ceil(most / (1 if is_shared else self.batch_split.ranks))
            wanted = size if is_shared else self._share(size)
            cursor = self.source.cursor
            cursor.rewind()
            for number in itertools.count():
                count = min(wanted, max(0, left - number * wanted)) if left else wanted
                batch = self._batch_of(cursor.take(count, next_epoch=False), number * size, size)
                if not self._world.any_rank(any(micro.samples for micro in batch.micro_batches)):
                    return
                yield batch

        return self.on_device(generate())

    def _share(self, size: int) -> int:
        """How many samples of a global batch of `size` this rank trains on."""
        return sum(map(len, self.batch_split.ranges(size)))

    def _batch_of(self, taken: list[Any], start: int, size: int) -> Batch:
        own = iter(taken)
        micro_batches = []
        for part in self.batch_split.ranges(size):
            shared = taken[part.start : part.stop]
            local = shared if self.stream.is_shared else list(itertools.islice(own, len(part)))
            # A sample from outside of the batch might use a parameter that the batch does not.
            filler = taken[:1] or self.source.filler
            rows = local or list(map(private_copy, filler * min(2, self.batch_split.micro_batch)))
            tensors = self.source.collate(rows)
            micro_batches.append(
                self.micro_batch(tensors, len(local), len(rows), start + part.start)
            )
        return Batch(micro_batches, None, start + size)
