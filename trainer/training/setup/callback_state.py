"""Puts the state of callbacks into checkpoints and snapshots, and takes it out again."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.checkpoint.format import CALLBACKS, checksum
from trainer.checkpoint.saved import SavedState
from trainer.data.iterables.digests import bytes_of
from trainer.distributed.world import World
from trainer.utils.errors import InputError, blaming
from trainer.utils.nested import Flat, Unstorable, flatten_state, unflatten_state

# The name of the callback behind `eval.patience`.
EARLY_STOPPING = "eval_patience"
# Beside a callback's own keys: which of its tensors were on a GPU.
_ON_DEVICE = "@on_device"
# The latest metrics, which a callback may read after a resume.
_METRICS = f"{CALLBACKS}@metrics"


class CallbackState:
    """Saves and restores the callbacks that have `state_dict`. All ranks use it together."""

    def __init__(self, callbacks: dict[str, Any], world: World, notices: list[str]) -> None:
        self.callbacks = callbacks
        self.world = world
        self.notices = notices
        # The latest value of each metric.
        self.metrics: dict[str, Any] = {}
        self._stateful = {k: v for k, v in callbacks.items() if hasattr(v, "state_dict")}
        self._differing: set[str] = set()

    def collect(self) -> dict[str, Any]:
        """Rank 0's states by checkpoint key, on every rank, as each node's snapshot needs."""
        if not self.callbacks:
            return {}
        with self.world.sync_errors():
            states = {name: self._flat_state(name) for name in self._stateful}
        digests = self.world.all_gather_object({k: _digest(v) for k, v in states.items()})
        collected = {_METRICS: dict(self.metrics)}
        for name, flat in states.items():
            if len({digest[name] for digest in digests}) > 1:
                flat = self.world.broadcast_object(flat)
                self._tell_once(name)
            collected |= {f"{CALLBACKS}{name}.{key}": value for key, value in flat.items()}
        return collected

    def restore(self, saved: SavedState, fork: bool = False) -> None:
        """Loads each callback's state, if `saved` has one. A `fork` gets its patience anew."""
        self.metrics.clear()
        if self.callbacks:
            self.metrics.update(saved.values.get(_METRICS, {}))
        stored = [
            key.removeprefix(CALLBACKS).removesuffix(f".{_ON_DEVICE}")
            for key in saved.values
            if key.startswith(CALLBACKS) and key.endswith(f".{_ON_DEVICE}")
        ]
        for name in stored:
            if name == EARLY_STOPPING and (fork or name not in self._stateful):
                continue
            if name in self._stateful:
                state = self._read(saved, f"{CALLBACKS}{name}.")
                with blaming(f"load_state_dict of the callback {name}"):
                    self._stateful[name].load_state_dict(state)
            else:
                self.notices.append(f"the callback {name} is gone, and its state is left behind")

    def _flat_state(self, name: str) -> Flat:
        with blaming(f"state_dict of the callback {name}"):
            state = self._stateful[name].state_dict()
        if not isinstance(state, dict):
            kind = type(state).__name__
            raise InputError(f"state_dict of the callback {name} returns a {kind}, not a dict")
        try:
            flat = flatten_state(tree_map_only(Tensor, Tensor.detach, state))
        except Unstorable as error:
            raise InputError(f"in the callback {name}: {error}") from None
        on_device = [key for key, value in flat.items() if getattr(value, "is_cuda", False)]
        return flat | {key: flat[key].cpu() for key in on_device} | {_ON_DEVICE: on_device}

    def _read(self, saved: SavedState, prefix: str) -> dict[Any, Any]:
        flat = read_entries(saved, prefix)
        for key in flat.pop(_ON_DEVICE):
            flat[key] = flat[key].to(self.world.device)
        return unflatten_state(flat)

    def _tell_once(self, name: str) -> None:
        if name not in self._differing:
            self._differing.add(name)
            self.notices.append(
                f"the state of the callback {name} differs between ranks; "
                "rank 0's is saved, and every rank resumes with that"
            )


def read_entries(saved: SavedState, prefix: str) -> Flat:
    """The values and whole CPU tensors under `prefix`, by the rest of their keys."""
    tensors = {
        key: torch.empty(shape, dtype=dtype, device="cpu")
        for key, (shape, dtype) in saved.tensors.items()
        if key.startswith(prefix)
    }
    if tensors:
        saved.read(tensors)
    entries = (saved.values | tensors).items()
    return {key.removeprefix(prefix): value for key, value in entries if key.startswith(prefix)}


def _digest(flat: Flat) -> str:
    def describe(tensor: Tensor) -> list[Any]:
        return [list(tensor.shape), checksum(bytes_of(tensor))]

    return checksum(json.dumps(flat, default=describe).encode())
