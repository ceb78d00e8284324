"""Checks how torchdata's loader resumes a stream that has no state.

The loader reads the epoch again up to its position, and takes for granted that those are the same
samples. Here it gets the random state that it first had, and its last batch is compared.
"""

import functools
import sys
import weakref
from typing import Any

from torch.utils.data import IterableDataset

from trainer.data.iterables.digests import digest_of
from trainer.data.iterables.states import has_state
from trainer.scripts.generators import Generators
from trainer.scripts.replay import OTHER_BATCHES, capture_samplers, restore_samplers
from trainer.utils.errors import InputError

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"
# Our entry in the loader's state.
_KEY = "pitstop"


def reads_again(loader: Any) -> bool:
    """Whether it is a loader of torchdata's, on an iterable data set without a state."""
    module = sys.modules.get(_MODULE)
    if not (module and isinstance(loader, module.StatefulDataLoader)):
        return False
    return isinstance(loader.dataset, IterableDataset) and not has_state(loader.dataset)


class Witness:
    """Adds to the loader's state what its epoch has drawn from, and what it has given last."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._record: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}
        for name in ("state_dict", "load_state_dict"):
            setattr(loader, name, functools.partial(getattr(self, name), getattr(loader, name)))
        loader._get_iterator = self._get_iterator

    def state_dict(self, state_dict: Any) -> dict[str, Any]:
        """The loader's own, with the record."""
        return state_dict() | {_KEY: dict(self._record)}

    def load_state_dict(self, load_state_dict: Any, state: dict[str, Any]) -> None:
        """Keeps the record for the next iterator. An earlier release has saved none."""
        self._loaded = state.get(_KEY, {})
        load_state_dict({key: value for key, value in state.items() if key != _KEY})

    def _get_iterator(self) -> Any:
        loader = self._loader
        if loaded := self._loaded:
            Generators.unpack(loaded["start"]).restore()
            restore_samplers(loader, loaded["samplers"])
        start = Generators.capture().pack()
        self._record = {"start": start, "samplers": capture_samplers(loader), "batches": 0}
        processes = "MultiProcessing" if loader.num_workers else "SingleProcess"
        kind = getattr(sys.modules[_MODULE], f"_Stateful{processes}DataLoaderIter")
        # It reads up to its position in its constructor.
        iterator = kind.__new__(kind)
        iterator._next_data = functools.partial(self._next_data, weakref.ref(iterator))
        state, loader.next_iter_state = loader.next_iter_state, None
        iterator.__init__(loader, state)
        self._loaded = {}
        # An iterator that has a state of its own reads nothing again.
        if self._record["batches"] and loaded.get("digest") not in (None, self._record["digest"]):
            raise InputError(OTHER_BATCHES)
        return iterator

    def _next_data(self, iterator: Any) -> Any:
        record = self._record
        name = "latest" if record["batches"] else "first"
        if name in self._loaded and record["batches"] in (0, self._loaded["batches"] - 1):
            Generators.unpack(self._loaded[name]).restore()
        generators = Generators.capture().pack()
        batch = type(iterator())._next_data(iterator())
        record |= {name: generators, "batches": record["batches"] + 1, "digest": digest_of(batch)}
        return batch
