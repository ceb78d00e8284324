"""Users' iterable data sets, which have no length and cannot seek."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.data import Data, files
from trainer.data.batching.collate import PROBE_BATCH_SIZE, collate
from trainer.data.batching.loader import Batch, Loader
from trainer.distributed.world import World
from trainer.utils.errors import DATA_SET, InputError, blaming
from trainer.utils.seeds import derive_seed, seed_all

_COMPARED = 8


class IterableSource:
    """Presents an iterable data set as a `Source` of length 0, for `IterableLoader` to read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate = functools.partial(collate, dataset)
        first = list(itertools.islice(self.epoch(0, 0), _COMPARED))
        # A sample to fill a batch where a rank has none. It may come from another rank.
        self.filler = first[:1]
        # A digest of each rank's first samples, once `compare_ranks` has gathered them.
        self.digests = [_digest(first)]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return 0

    def epoch(self, number: int, seed: int) -> Iterator[Any]:
        """Yields the samples of one pass over the data set.

        The global generators are seeded before each, so they are the same on all ranks, whatever
        the model has drawn from them.
        """
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(number)
        seed_all(derive_seed(seed, "epoch", number))
        with blaming(DATA_SET), files.reaching(DATA_SET):
            for count, sample in enumerate(self.dataset):
                yield sample
                seed_all(derive_seed(seed, "sample", number, count))

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """A batch of the filler sample, repeated, for trial passes."""
        return self.collate(self.filler * len(indices))


def _digest(samples: list[Any]) -> str:
    digest = xxhash.xxh3_64()
    for leaf in tree_leaves(samples):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        plain = isinstance(leaf, str | bytes | int | float | np.generic)
        digest.update(
            leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(plain and leaf).encode()
        )
    return digest.hexdigest()


def require_one_stream(data: Data, what: str) -> None:
    """Refuses `what`, a change of the batch size, if each rank reads a stream of its own."""
    if isinstance(data.train, IterableSource) and len(set(data.train.digests)) > 1:
        raise InputError(
            f"{what} would lose each rank's position in its own stream; let the data set give "
            "every rank the same samples, and Pitstop deals them out"
        )


def compare_ranks(data: Data, world: World) -> Data:
    """Tells each rank how the others' iterable data sets begin, and drops an empty `val`.

    All ranks call it together.
    """
    for source in (data.train, *data.val_sets.values()):
        if isinstance(source, IterableSource):
            found = world.all_gather_object((source.digests[0], source.filler))
            source.digests = [digest for digest, _ in found]
            source.filler = next((filler for _, filler in found if filler), [])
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
    """Loads batches from an iterable data set, of which each rank reads its own copy.

    If all copies start alike, they are one stream, and each rank keeps its share of it.
    """

    source: IterableSource

    def join(self, world: World) -> None:
        """Finds out whether the ranks read the same stream or each their own shard.

        All ranks call it together.
        """
        self._world = world
        digests = self.source.digests
        self._same_stream = len(set(digests)) == 1
        owners = world.all_gather_object(self.batch_split.rank)
        if len(set(zip(owners, digests, strict=True))) > self.batch_split.ranks:
            raise InputError(
                "the data set gives other samples to the ranks of one tensor or pipeline group; "
                "let it give every rank the same, and Pitstop deals them out"
            )

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        """The batches of `size` samples from stream position `start` up to `stop`."""

        def generate() -> Iterator[Batch]:
            # All that a resume can do is to read up to its place.
            already_read = start
            if not self._same_stream:
                already_read = start // size * self._samples_to_read(size)
            samples = itertools.islice(self._endless(), already_read, None)
            for first in range(start, stop, size):
                yield self._next_batch(samples, first, size)

        return self.on_device(generate())

    def eval_batches(self, most: int | None, size: int) -> Iterator[Batch]:
        """The batches of one epoch, or of its first `most` samples, until all ranks run out."""

        def generate() -> Iterator[Batch]:
            share = most
            if most and not self._same_stream:
                share = math.ceil(most / self.batch_split.ranks)
            samples = itertools.islice(self.source.epoch(0, self.seed), share)
            for first in itertools.count(0, size):
                batch = self._next_batch(samples, first, size)
                if not self._world.any_rank(any(micro.samples for micro in batch.micro_batches)):
                    return
                yield batch

        return self.on_device(generate())

    def _endless(self) -> Iterator[Any]:
        for number in itertools.count():
            samples = self.source.epoch(number, self.seed)
            if not (first := list(itertools.islice(samples, 1))):
                if number:
                    raise InputError(
                        "the data set is empty the second time; each iter() must start it anew"
                    )
                return
            yield from itertools.chain(first, samples)

    def _samples_to_read(self, size: int) -> int:
        """How many samples this rank reads for a global batch of `size`."""
        return size if self._same_stream else sum(map(len, self.batch_split.ranges(size)))

    def _next_batch(self, samples: Iterator[Any], start: int, size: int) -> Batch:
        taken = list(itertools.islice(samples, self._samples_to_read(size)))
        own = iter(taken)
        micro_batches = []
        for part in self.batch_split.ranges(size):
            shared = taken[part.start : part.stop]
            local = shared if self._same_stream else list(itertools.islice(own, len(part)))
            # A sample from outside of the batch might use a parameter that the batch does not.
            filler = taken[:1] or self.source.filler
            rows = local or filler * min(2, self.batch_split.micro_batch)
            tensors = self.source.collate(rows)
            micro_batches.append(
                self.micro_batch(tensors, len(local), len(rows), start + part.start)
            )
        return Batch(micro_batches, None, start + size)
