"""Cuts a data set into global batches that are the same on any number of ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainer.data.batching.order import SampleOrder
from trainer.data.batching.workers import Forks
from trainer.scripts.generators import Generators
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
        if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__"):
            raise InputError(
                f"run.batches needs a data set with a length and an index, not a "
                f"{type(dataset).__name__}; or attach a loader with state_dict, and use run.steps"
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


def _unchanged(batch: Any) -> Any:
    return batch
