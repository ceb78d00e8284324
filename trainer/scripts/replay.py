"""Brings a framework's `DataLoader` back to where it was in mid-epoch.

An epoch is begun again with the random state that it first had. The last few batches, which were
loaded and not yet trained on, are also loaded with theirs.
"""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from trainer.checkpoint.format import checksum
from trainer.scripts.generators import Generators
from trainer.utils.errors import InputError

# How to get and to set the state of each kind of generator that a sampler may have.
_OWN_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda one: one.bit_generator.state,
        lambda one, state: setattr(one.bit_generator, "state", state),
    ),
}
_PARTS = ("sampler", "batch_sampler")
DIFFERENT_BATCHES = (
    "warning: the loader gives other batches than before the restart; its sampler or data set has "
    "state that is not in a random generator, or the data has changed"
)


class Replay:
    """Records an epoch as it is loaded. It is attached, so its record is part of the state."""

    def __init__(self, device: torch.device, kept: int, may_skip: bool = True) -> None:
        """It loads the last `kept` batches again. If it `may_skip`, those before come as None."""
        self.device = device
        self._may_skip = may_skip
        self._start: tuple[Generators, dict[str, Any]] | None = None
        # The generators before the epoch's first batch and before its latest, by their numbers.
        self._first: list[tuple[int, Generators]] = []
        self._recent: deque[tuple[int, Generators]] = deque(maxlen=kept)
        self._batch: Any = None
        self._is_closed = False
        self._loaded: dict[str, Any] = {}
        # If set, the next epoch is the recorded one, and leaves out so many batches.
        self.resume_at: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """The record of the present epoch."""
        if not self._start:
            return {}
        generators, samplers = self._start
        loads = dict([*self._first, *self._recent])
        return {
            "numbers": list(loads),
            "generators": torch.stack([one.pack() for one in (generators, *loads.values())]),
            "samplers": samplers,
            "batch": None if self._is_closed else _digest(self._batch),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps a record for `resume_at`."""
        self._loaded = state

    def has_other_batch(self) -> bool:
        """After resuming: whether the batch loaded last is not the one that was then."""
        recorded = self._loaded.get("batch")
        return recorded is not None and recorded != _digest(self._batch)

    def close(self, in_epoch: bool) -> None:
        """Takes note that training has ended, and so is not about to train on what was loaded."""
        self._is_closed = True
        self._start = self._start if in_epoch else None

    def wrap(self, loader: Any) -> None:
        """Has `loader` go through this object."""
        if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
            raise InputError(f"attach cannot resume a {type(loader).__name__}; use a DataLoader")
        for name, is_set in (
            ("persistent_workers=True", loader.persistent_workers),
            ("in_order=False", loader.num_workers and not loader.in_order),
        ):
            if is_set:
                raise InputError(f"attach cannot resume a DataLoader with {name}; leave that out")
        vars(loader)["_get_iterator"] = lambda: self._begin(loader)

    def _begin(self, loader: DataLoader) -> Iterator[Any]:
        loads: dict[int, Generators] = {}
        skipped, self.resume_at = self.resume_at, None
        if skipped is not None and self._loaded:
            start, *others = map(Generators.unpack, self._loaded["generators"])
            loads = dict(zip(self._loaded["numbers"], others, strict=True))
            start.restore(self.device)
            _restore_samplers(loader, self._loaded["samplers"])
        self._start = (Generators.capture(self.device), _capture_samplers(loader))
        self._first = []
        self._recent.clear()
        return self._batches(loader, type(loader)._get_iterator(loader), loads, skipped or 0)

    def _batches(
        self, loader: DataLoader, source: Any, loads: dict[int, Generators], skipped: int
    ) -> Iterator[Any]:
        # Workers and streams have random state that depends on every batch before.
        by_index = not loader.num_workers and not isinstance(loader.dataset, IterableDataset)
        last = max(loads, default=-1)
        for number in range(1 << 62):
            try:
                if by_index and self._may_skip and number < last and number not in loads:
                    source._next_index()
                    self._batch = None
                else:
                    if number in loads:
                        loads[number].restore(self.device)
                    generators = Generators.capture(self.device)
                    self._batch = next(source)
                    (self._recent if number else self._first).append((number, generators))
            except StopIteration:
                return
            if number >= skipped:
                yield self._batch


def _owners(part: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The loader and its samplers, each with the path to it."""
    yield path, part
    for name in _PARTS:
        if hasattr(inner := getattr(part, name, None), "__dict__"):
            yield from _owners(inner, f"{path}{name}.")


def _capture_samplers(loader: DataLoader) -> dict[str, Any]:
    state = {}
    for path, owner in _owners(loader):
        for name, value in vars(owner).items():
            if type(value) in _OWN_GENERATORS:
                state[path + name] = _OWN_GENERATORS[type(value)][0](value)
            elif name == "epoch" and isinstance(value, int):
                state[path + name] = value
    return state


def _restore_samplers(loader: DataLoader, state: dict[str, Any]) -> None:
    for path, owner in _owners(loader):
        for name, value in list(vars(owner).items()):
            if type(value) in _OWN_GENERATORS and path + name in state:
                _OWN_GENERATORS[type(value)][1](value, state[path + name])
            elif name == "epoch" and path + name in state:
                owner.epoch = state[path + name]


def _digest(batch: Any) -> list[str]:
    """The checksums of a batch's tensors. transformers wraps its dictionaries."""
    leaves = tree_leaves(getattr(batch, "data", batch) if hasattr(batch, "keys") else batch)
    dense = (one for one in leaves if isinstance(one, Tensor) and one.layout == torch.strided)
    flat = (one.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for one in dense)
    return [checksum(one.numpy()) for one in flat]
