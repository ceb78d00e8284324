"""Brings a framework's `DataLoader` back to where it was in mid-epoch.

An epoch is begun again with the random state that it first had. The last few batches, which were
loaded and not yet trained on, are also loaded with theirs. A stream with `state_dict` starts from
a state of shortly before them.
"""

import itertools
import random
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from trainer.checkpoint.format import checksum
from trainer.data.iterables import cursor, states
from trainer.data.iterables.digests import bytes_of, digest_of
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
OTHER_BATCHES = (
    "cannot resume: the loader does not give the batches that it gave before, so some samples "
    "would be repeated and others skipped. If the data has changed, restore it. Otherwise "
    f"{cursor.SEED_IT}, and start a new run from these weights. {cursor.ONLY_NOISE}"
)
# The generators with which batches were loaded, by their numbers.
_Loads = dict[int, Generators]
_Batches = Generator[Any, None, None]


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
        self._loader: Any = None
        # What a stream goes on from, if training has ended with an epoch.
        self._after_epoch: dict[str, Any] = {}
        # Of a stream: the digests of its first and its latest batch as they were loaded, and
        # whether a resume has yet to come by the recorded ones.
        self._digests: list[int] | None = None
        self._is_unconfirmed = False
        # A stream whose state is at hand, and its states before the batches of some numbers.
        self._stateful: Any = None
        self._states = states.States()
        self._anchors: list[tuple[int, str]] = []
        self._echo: states.Echo | None = None

    def state_dict(self) -> dict[str, Any]:
        """The record of the present epoch."""
        if not self._start:
            return self._after_epoch
        generators, samplers = self._start
        loads = dict([*self._first, *self._recent])
        oldest = self._recent[0][0] if self._recent else 0
        usable = [one for one in self._anchors if one[0] < max(1, oldest)]
        return {
            "numbers": list(loads),
            "generators": torch.stack([one.pack() for one in (generators, *loads.values())]),
            "samplers": samplers,
            "batch": None if self._is_closed or self._digests else _digest(self._batch),
            "digests": self._digests,
            "anchors": usable[:1] + usable[1:][-1:],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps a record for `resume_at`."""
        self._loaded = state

    def require_same_batch(self) -> None:
        """After resuming: refuses to go on unless the batch loaded last is the one from then."""
        recorded = self._loaded.get("batch")
        if self._is_unconfirmed or (recorded is not None and recorded != _digest(self._batch)):
            raise InputError(OTHER_BATCHES)

    def close(self, in_epoch: bool) -> None:
        """Takes note that training has ended, and so is not about to train on what was loaded."""
        self._is_closed = True
        self._start = self._start if in_epoch else None
        if self.is_stream and not in_epoch:
            state = self._states.take(self._stateful, now=True)
            self._after_epoch = {"samplers": capture_samplers(self._loader), "state": state}

    @property
    def is_stream(self) -> bool:
        """Whether the loader's data set is an iterable one."""
        return isinstance(self._loader.dataset, IterableDataset)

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
        self._loader = loader
        stream = _unsharded(loader.dataset)
        is_at_hand = isinstance(stream, IterableDataset) and not loader.num_workers
        is_exact = is_at_hand and states.has_state(stream) and not states.has_hidden_buffer(stream)
        self._stateful = stream if is_exact else None
        vars(loader)["_get_iterator"] = lambda: self._begin(loader)

    def require_repeatable(self) -> None:
        """Before the first epoch: refuses a stream that no replay would give again."""
        if self.is_stream:
            cursor.require_repeatable(_unsharded(self._loader.dataset))

    def _begin(self, loader: DataLoader) -> Iterator[Any]:
        skipped, self.resume_at = self.resume_at, None
        if skipped is None or "generators" not in self._loaded:
            if skipped is not None and self._loaded:
                self._go_on_after_epoch()
            self._anchors = []
            self._drop_anchor(0)
            return itertools.islice(self._open(loader, {}), skipped, None)
        _, *others = map(Generators.unpack, self._loaded["generators"])
        loads = dict(zip(self._loaded["numbers"], others, strict=True))
        self._is_unconfirmed = self._loaded.get("digests") is not None
        self._anchors = list(self._loaded.get("anchors", ())) if self._stateful is not None else []
        go_on = self._from_anchors if self._anchors and loads else self._reopen
        return itertools.islice(go_on(loader, loads), skipped, None)

    def _go_on_after_epoch(self) -> None:
        restore_samplers(self._loader, self._loaded["samplers"])
        if self._loaded["state"] and self._stateful is not None:
            states.load_state(self._stateful, self._loaded["state"])
            states.forget_loaded(self._stateful)  # To `datasets`, that state means an empty epoch.

    def _reopen(self, loader: DataLoader, loads: _Loads, first: int = 0) -> _Batches:
        Generators.unpack(self._loaded["generators"][0]).restore(self.device)
        restore_samplers(loader, self._loaded["samplers"])
        return self._open(loader, loads, first)

    def _open(self, loader: DataLoader, loads: _Loads, first: int = 0) -> _Batches:
        self._start = (Generators.capture(self.device), capture_samplers(loader))
        self._first = [(0, loads[0])] if first else []
        self._recent.clear()
        self._digests = self._loaded["digests"] if first else None
        return self._batches(loader, type(loader)._get_iterator(loader), loads, first)

    def _from_anchors(self, loader: DataLoader, loads: _Loads) -> Iterator[Any]:
        """Tries the stream's states, the latest first, until one leads to the recorded batch."""
        end = max(loads) + 1
        # Before iter(), a state may still be that of the pass before.
        for first, state in [*reversed(self._anchors), (0, None)]:
            if state:
                states.load_state(self._stateful, state)
            self._echo = states.Echo(1, self._loaded["digests"][:1]) if first else None
            batches = self._reopen(loader, loads, first)
            kept = deque(itertools.islice(batches, end - first), self._recent.maxlen)
            states.forget_loaded(self._stateful)
            if not self._is_unconfirmed:
                break
            batches.close()  # It may set the position as it ends.
        filler = None if self._may_skip or not kept else kept[0]
        return itertools.chain(itertools.repeat(filler, end - len(kept)), kept, batches)

    def _drop_anchor(self, number: int) -> None:
        """Keeps the stream's state at the epoch's start, and from before the recent batches."""
        if self._stateful is None:
            return
        if state := self._states.take(self._stateful, now=not number):
            self._anchors.append((number, state))
        oldest = self._recent[0][0] if self._recent else 0
        while len(self._anchors) > 2 and self._anchors[2][0] < oldest:
            del self._anchors[1]

    def _batches(self, loader: DataLoader, source: Any, loads: _Loads, first: int) -> _Batches:
        # Workers and streams have random state that depends on every batch before.
        by_index = not loader.num_workers and not self.is_stream
        last = max(loads, default=-1)
        if first:  # The stream may draw its order as it starts.
            loads[0].restore(self.device)
        for number in itertools.count(first):
            try:
                if by_index and self._may_skip and number < last and number not in loads:
                    source._next_index()
                    self._batch = None
                else:
                    if number > max(last, 0):
                        self._drop_anchor(number)
                    if number in loads:
                        loads[number].restore(self.device)
                    generators = Generators.capture(self.device)
                    self._batch = next(source)
                    (self._recent if number else self._first).append((number, generators))
            except StopIteration:
                return
            if self.is_stream:
                self._note_digest(number, last)
            yield self._batch

    def _note_digest(self, number: int, last: int) -> None:
        digest = digest_of(self._batch)
        self._digests = [self._digests[0] if self._digests else digest, digest]
        if number == last and self._digests == self._loaded.get("digests"):
            self._is_unconfirmed = False
        if self._echo:
            self._echo.hear(digest, begins_epoch=not number)
            self._echo.check()


def _unsharded(dataset: Any) -> Any:
    """The user's data set, which accelerate may have wrapped to deal it out."""
    return dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset


def _owners(loader: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The loader, its samplers and the stages of its stream, each with the path to it."""
    yield path, loader
    for name in _PARTS:
        if hasattr(inner := getattr(loader, name, None), "__dict__"):
            yield from _owners(inner, f"{path}{name}.")
    if not path and isinstance(loader.dataset, IterableDataset):
        stream = _unsharded(loader.dataset)
        stages = getattr(stream, "pipeline", None)  # WebDataset's count their epochs themselves.
        for number, stage in enumerate([stream, *(stages if isinstance(stages, list) else ())]):
            if hasattr(stage, "__dict__"):
                yield f"stream{number}.", stage


def capture_samplers(loader: DataLoader) -> dict[str, Any]:
    """The generators and epoch counts of a loader's samplers, and of its stream."""
    state = {}
    for path, owner in _owners(loader):
        for name, value in vars(owner).items():
            if type(value) in _OWN_GENERATORS:
                state[path + name] = _OWN_GENERATORS[type(value)][0](value)
            elif name == "epoch" and isinstance(value, int):
                state[path + name] = value
    return state


def restore_samplers(loader: DataLoader, state: dict[str, Any]) -> None:
    """The inverse of `capture_samplers`."""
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
    return [checksum(bytes_of(one)) for one in dense]
