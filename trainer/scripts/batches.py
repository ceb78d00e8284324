"""Cuts a data set into global batches that are the same on any number of ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from trainer.data.batching.order import SampleOrder
from trainer.data.batching.workers import Forks
from trainer.data.datasets import is_indexed
from trainer.data.iterables.cursor import Cursor
from trainer.data.iterables.stream import Stream
from trainer.distributed.world import control_group
from trainer.scripts.generators import Generators
from trainer.training.setup.stream_state import StreamState
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed, seed_all


class Shares:
    """Loads a rank's share of a batch, given the position in the run's order at which it starts.

    What a sample draws at random depends on its position alone, and the script's own generators are
    left as they were.
    """

    def __init__(
        self, dataset: Any, size: int, seed: int, collate: Callable[[list], Any] | None
    ) -> None:
        if not is_indexed(dataset):
            raise InputError(
                "run.batches needs a data set with a length and an index, or with an __iter__ that "
                f"can start again, not a {type(dataset).__name__}; or attach a loader with "
                "state_dict, and use run.steps"
            )
        if not len(dataset):
            raise InputError("run.batches has been given an empty data set")
        self.dataset = dataset
        self.size = size
        self.seed = seed
        self.collate = collate or default_collate
        self._order = SampleOrder(len(dataset), seed)
        # Seeding takes longer than fetching from a tensor, so it waits until something is drawn.
        self._draws = False

    def __getitem__(self, start: int) -> Any:
        indices = self._order.indices(start, start + self.size).tolist()
        before = Generators.capture()
        if not self._draws:
            at_once = getattr(self.dataset, "__getitems__", None)
            batch = self.collate(
                at_once(indices) if at_once else [self.dataset[i] for i in indices]
            )
            if Generators.capture() == before:
                return batch
            self._draws = True
        samples = []
        for position, index in enumerate(indices, start):
            seed_all(derive_seed(self.seed, "sample", position))
            samples.append(self.dataset[index])
        batch = self.collate(samples)
        before.restore()
        return batch

    def load(self, starts: range, workers: int, pin: bool) -> Iterator[Any]:
        """The shares at `starts`, loaded ahead by so many processes."""
        if not workers:
            return map(self.__getitem__, starts)
        dataset: Any = self
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=starts,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin,
            multiprocessing_context=Forks(),
            generator=torch.Generator(),  # Or it would draw from the script's.
        )
        return iter(loader)


class StreamShares:
    """Reads a rank's shares from an iterable data set, through all loops that are given it."""

    def __init__(self, dataset: Any, name: str, rank: int, ranks: int) -> None:
        """Its place is saved under `name`."""
        self.dataset = dataset
        self._name = name
        self._rank = rank
        self._ranks = ranks
        self._stream: Stream | None = None

    def open(self, seed: int, state: StreamState | None) -> None:
        """Goes to its place in `state`, unless it is open. All ranks call it together."""
        if self._stream:
            return
        with _leaving_generators():
            cursor = Cursor(self.dataset, seed, compare=state is not None)
            digests = self._of_all_ranks(cursor.first_digest if cursor.first else -1)
            if -1 in digests:
                raise InputError(f"run.batches has no sample for rank {digests.index(-1)}")
            self._stream = Stream(cursor, self._rank, digests)
            if state:
                state.open(self._name, self._stream)

    def _of_all_ranks(self, number: int) -> list[int]:
        if self._ranks == 1:
            return [number]
        if not dist.is_initialized():
            raise InputError(
                "run.batches has to ask the other ranks whether an iterable data set shards "
                "itself; call init_process_group first"
            )
        group = control_group()
        numbers = torch.zeros(self._ranks, 1, dtype=torch.int64, device="cpu")
        dist.all_gather(list(numbers), numbers.new_tensor([number]), group)
        dist.destroy_process_group(group)
        return numbers.flatten().tolist()

    def load(self, global_batch: int, collate: Callable[[list], Any] | None) -> Iterator[Any]:
        """Its next shares, each read as it is asked for."""
        stream = self._stream
        assert stream
        size = global_batch // self._ranks
        first = self._rank * size if stream.is_shared else 0
        while True:
            with _leaving_generators():
                samples = stream.take(stream.stop, global_batch, size)
                batch = (collate or default_collate)(samples[first : first + size])
            stream.trained(stream.stop)  # No state is kept before the step on it has ended.
            yield batch


@contextlib.contextmanager
def _leaving_generators() -> Iterator[None]:
    before = Generators.capture()
    yield
    before.restore()


def _unchanged(batch: Any) -> Any:
    return batch
