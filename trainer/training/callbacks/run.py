"""The argument that callbacks get. Its public names are part of the interface."""

import contextlib
import math
import numbers
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainer.distributed.shards import gather_whole
from trainer.models import CustomCall, nf4
from trainer.models.spec import spec_of
from trainer.training.trainer import Trainer
from trainer.utils.errors import InputError, suggest

# These have a fixed meaning in every row, and `status`, the report and resumes rely on it.
_TAKEN = ("step", "time", "loss", "grad_norm", "lr", "world_size", "attempt", "samples_per_s")


class Requests:
    """What one rank's callback has asked for during one hook."""

    def __init__(self) -> None:
        self.logged: dict[str, float] = {}
        self.save = False
        self.stop = False
        # Holds the averaged weights in the model from the first `Run.model` to the hook's end.
        self.averaged: contextlib.ExitStack | None = None

    def leave_average(self) -> None:
        """Gives the model its training weights back."""
        if self.averaged:
            self.averaged.close()
            self.averaged = None


class Run:
    """A training run, as a callback sees it on one rank."""

    def __init__(self, trainer: Trainer, path: Path, requests: Requests) -> None:
        self._trainer = trainer
        self._state = trainer.state
        self._requests = requests
        self.rank = trainer.world.rank
        self.dir = path

    @property
    def step(self) -> int:
        """The number of optimizer steps taken so far."""
        return self._state.progress.step

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest value of each metric."""
        return self._trainer.metrics | self._requests.logged

    def log(self, **values: Any) -> None:
        """Adds numbers to this step's row. Where ranks give different ones, the lowest's count."""
        self._trainer.heartbeat.beat_in_callback()
        for name, value in values.items():
            if name in _TAKEN:
                raise InputError(f"run.log({name}=...): that name is taken; choose another")
            if math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "item"):
                value = value.item()
            if not isinstance(value, numbers.Real):
                raise InputError(f"run.log({name}=...) takes one number, not {value!r:.80}")
            self._requests.logged[name] = value if isinstance(value, int) else float(value)

    def save(self) -> None:
        """Asks for a checkpoint of this step. One rank's request is enough."""
        self._requests.save = True

    def stop(self) -> None:
        """Asks the run to save this step and end. One rank's request is enough."""
        self._requests.stop = True

    def model(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model as an evaluation does, and returns its outputs.

        All ranks have to call it equally often. With `train.ema` it uses the averaged weights.
        """
        strategy = self._state.strategy
        self._trainer.heartbeat.beat("eval")
        if not self._requests.averaged:
            self._requests.averaged = contextlib.ExitStack()
            self._requests.averaged.enter_context(strategy.averaged())
        device = self._state.world.device
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return strategy.call(CustomCall(inputs, None, _call_with))

    def read_weights(self, pattern: str = "*") -> dict[str, Tensor]:
        """Whole CPU copies of the weights whose names match. All ranks call it together."""
        names = [name for name in self._names() if fnmatchcase(name, pattern)]
        if not names:
            hint = suggest(pattern, self._names())
            raise InputError(f"run.read_weights: {pattern} matches no parameter; {hint}")
        local = self._local_weights()
        weights = {}
        for name in names:
            stored = self._state.aliases.get(name, name)
            shape, dtype = self._state.weight_specs[stored]
            if is_packed := stored in spec_of(self._state.model).quantised:
                shape, dtype = nf4.packed_shape(shape), torch.uint8
            whole = gather_whole(local.get(stored), shape, dtype, self._state.world.device)
            weights[name] = nf4.unpack(whole, torch.float32) if is_packed else whole
        return weights

    def write_weights(self, weights: dict[str, Tensor]) -> None:
        """Replaces weights by name. All ranks call it together, with the same values."""
        local = self._local_weights()
        for name, values in weights.items():
            if name not in self._names():
                hint = suggest(name, self._names())
                raise InputError(f"run.write_weights: there is no parameter {name}; {hint}")
            stored = self._state.aliases.get(name, name)
            if stored in spec_of(self._state.model).base_names:
                raise InputError(
                    f"run.write_weights: {name} is frozen under LoRA and is not saved, so a "
                    "resume would lose the change"
                )
            shape, _ = self._state.weight_specs[stored]
            if values.shape != shape:
                raise InputError(
                    f"run.write_weights: {name} has the shape {list(shape)}, "
                    f"not {list(values.shape)}"
                )
            with torch.no_grad():
                for shard, view in local.get(stored, {}).items():
                    view.copy_(values[shard.slices()])
        self._state.strategy.weights_changed()
        self._trainer.weights_written = True

    def _names(self) -> list[str]:
        return [*self._state.weight_specs, *self._state.aliases]

    def _local_weights(self) -> dict[str, Any]:
        self._requests.leave_average()
        self._state.strategy.set_mode(training=False)
        return self._state.strategy.weights()


def _call_with(model: nn.Module, inputs: Any, targets: None) -> Any:
    args, kwargs = inputs
    return model(*args, **kwargs)
