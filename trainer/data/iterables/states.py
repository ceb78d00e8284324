"""Takes a data set's `state_dict` as text, as seldom as its cost demands, and loads it again."""

import base64
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.iterables.digests import bytes_of
from trainer.utils.errors import InputError, brief
from trainer.utils.nested import Unstorable, describe, rebuild

# The share of the time that taking states may cost.
_SHARE = 0.02
_LARGEST_TOGETHER = 64 << 20
# A longer list is taken to hold data, and so is a list in a list, unless it is a pair or the like.
_MOST_PARTS = 10_000
_CONTAINERS = (list, tuple, dict)


def has_state(dataset: Any) -> bool:
    """Whether it has `state_dict` and `load_state_dict`."""
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def parts_of(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """A data set or a loader, and the iterables that it is made of."""
    seen = set() if seen is None else seen
    inner: Iterable[Any] = ()
    if id(value) in seen or isinstance(value, Tensor | type):
        return
    seen.add(id(value))
    if isinstance(value, _CONTAINERS):
        if len(value) <= _MOST_PARTS:
            items = value.values() if isinstance(value, dict) else value
            inner = [one for one in items if not isinstance(one, _CONTAINERS) or len(one) <= 4]
    elif hasattr(type(value), "__iter__") and hasattr(value, "__dict__"):
        yield value
        inner = list(vars(value).values())
    for one in inner:
        yield from parts_of(one, seen)


def has_hidden_buffer(dataset: Any) -> bool:
    """Whether it draws on a shuffle buffer of `datasets`, which no `state_dict` includes."""
    return any(type(one).__name__ == "BufferShuffledExamplesIterable" for one in parts_of(dataset))


def is_unseeded(step: Any) -> bool:
    """Whether a step of `datasets` has a seed from the system, with more bits than anyone types."""
    bits = getattr(getattr(step, "generator", None), "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if not isinstance(bits, np.random.PCG64) or not isinstance(entropy, int) or entropy < 2**96:
        return False
    # Before NumPy 2, a copy of a generator had a new sequence that it never used.
    return np.random.PCG64(entropy).state["state"]["inc"] == bits.state["state"]["inc"]


def forget_loaded(dataset: Any) -> None:
    """Once reading has begun. Until `set_epoch`, `datasets` starts at a loaded state each time."""
    for part in parts_of(dataset):
        if vars(part).get("_starting_state_dict"):
            part._starting_state_dict = None


class Echo:
    """Notices a data set that begins the next epoch where a loaded state has put it."""

    def __init__(self, length: int, first: list[int]) -> None:
        """It compares `length` digests. A stream may well begin again with its `first` ones."""
        self._length = length
        self._first = first
        self._loaded: list[int] = []
        self._next: list[int] | None = None

    def hear(self, digest: int, begins_epoch: bool) -> None:
        """Takes each digest from the loaded state on."""
        if begins_epoch and self._next is None:
            self._next = []
        heard = self._loaded if self._next is None else self._next
        if len(heard) < self._length:
            heard.append(digest)

    def check(self) -> None:
        """Refuses to go on, if it has noticed that."""
        # Fewer may agree by chance, and the resume's own check has then reached the next epoch.
        if len(self._loaded) == self._length and self._next == self._loaded != self._first:
            raise InputError(
                "since the resume, the data set begins each epoch where load_state_dict has put "
                "it, and so skips samples; let a loaded position hold for one iter() only"
            )


class States:
    """Takes the states of one data set."""

    def __init__(self) -> None:
        # Why the last call has given none, unless it came too soon.
        self.obstacle = ""
        # How many ranks have a state of their own. Each snapshot holds those of all.
        self.ranks = 1
        self._due_at = 0.0
        self._cost = 0.0

    def fits(self, text: str) -> bool:
        """Whether a state is small enough for each of the ranks to have one like it."""
        return self.ranks == 1 or self.ranks * len(text) <= _LARGEST_TOGETHER

    def take(self, dataset: Any, now: bool = False) -> str | None:
        """A copy of the state, if there is one to be had, and it is due or needed `now`."""
        began = time.perf_counter()
        if not has_state(dataset):
            self.obstacle = "it has no state_dict and load_state_dict"
            return None
        if began < self._due_at and not now:
            return None
        text = None
        try:
            text = _as_text(dataset.state_dict())
            self.obstacle = ""
            if not self.fits(text):
                text, self.obstacle = None, "the states of all ranks together are over 64 MiB"
        except Unstorable as error:
            self.obstacle = f"its state holds {error.what}"
        except Exception as error:  # Some need arguments, or have a state only while they are read.
            self.obstacle = f"its state_dict fails ({brief(error)})"
        ended = time.perf_counter()
        # The lesser of two, since a suspension or a busy moment inflates one.
        self._due_at = ended + min(self._cost, ended - began) / _SHARE
        self._cost = ended - began
        return text


def _as_text(state: Any) -> str:
    tensors: list[Tensor] = []
    description = describe(state, tensors, detach=True)
    stored = [
        [str(one.dtype).removeprefix("torch."), one.shape, base64.b64encode(bytes_of(one)).decode()]
        for one in tensors
    ]
    return json.dumps([description, stored])


def load_state(dataset: Any, text: str) -> None:
    """Gives the data set a state that `States.take` has returned. Its tensors are on the CPU."""
    description, stored = json.loads(text)
    tensors = {}
    for number, (dtype, shape, encoded) in enumerate(stored):
        tensors[f"@{number}"] = tensor = torch.empty(shape, dtype=vars(torch)[dtype])
        bytes_of(tensor)[:] = base64.b64decode(encoded)
    dataset.load_state_dict(rebuild(description, tensors))
