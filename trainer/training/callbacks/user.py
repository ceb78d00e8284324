"""Builds the user's callbacks, and calls them so that all ranks stay in agreement."""

import functools
from collections.abc import Sequence
from typing import Any

from trainer.config.schema.named import CallbacksConfig
from trainer.config.targets import instantiate, parameters
from trainer.training.callbacks import HOOKS
from trainer.training.callbacks.run import Requests, Run
from trainer.training.trainer import Trainer
from trainer.utils.errors import InputError, blaming, either
from trainer.utils.seeds import derive_seed, seed_all


def name_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Names the callbacks of the Python API by their classes: `Probe`, `Probe_2` and so on."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        kind = type(callback).__name__
        earlier = sum(type(other).__name__ == kind for other in named.values())
        named[f"{kind}_{earlier + 1}" if earlier else kind] = callback
    return named


def build_callbacks(config: CallbacksConfig, given: dict[str, Any], seed: int) -> dict[str, Any]:
    """The callbacks by name: the objects that are `given`, and those that the config names."""
    seed_all(derive_seed(seed, "callbacks"))
    callbacks = {}
    for name, entry in config.entries.items():
        callbacks[name] = given[name] if name in given else instantiate(f"callbacks.{name}", entry)
        _check(name, callbacks[name])
    return callbacks


def _check(name: str, callback: Any) -> None:
    hooks = [key for key in dir(callback) if key.startswith("on_")]
    hooks = [key for key in hooks if callable(getattr(callback, key))]
    if isinstance(callback, type):
        raise InputError(f"the callback {callback.__name__} is a class; pass an instance of it")
    for hook in hooks:
        if hook not in HOOKS:
            raise InputError(
                f"the callback {name} has {hook}, which would never be called; "
                f"the hooks are {', '.join(HOOKS)}"
            )
        taken = parameters(getattr(callback, hook)).values()
        required = [p for p in taken if p.default is p.empty and "VAR" not in p.kind.name]
        if not taken or len(required) > 1:
            raise InputError(f"{hook} of the callback {name} has to take one argument, run")
    if not hooks:
        raise InputError(f"the callback {name} has no method {either(list(HOOKS))}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise InputError(f"the callback {name} needs both state_dict and load_state_dict")


class SyncedCallback:
    """Wraps a callback, and makes what it logs or asks for on any rank hold on all."""

    def __init__(self, name: str, callback: Any, trainer: Trainer, requests: Requests) -> None:
        self.name = name
        self.trainer = trainer
        self.requests = requests
        for hook in HOOKS:
            if method := getattr(callback, hook, None):
                setattr(self, hook, functools.partial(self._call, hook, method))

    def _call(self, hook: str, method: Any, run: Run) -> None:
        trainer = self.trainer
        requests = self.requests
        world = trainer.world
        # What it draws is then the same on all ranks, and after a resume.
        seed_all(derive_seed(trainer.state.train.seed, self.name, hook, run.step), world.device)
        name = f"{hook} of the callback {self.name}"
        with blaming(name), trainer.heartbeat.in_callback(name):
            method(run)
        requests.leave_average()
        with trainer.heartbeat.awaiting_callback(name):
            save, stop, logged = world.all_reduce_max(
                [requests.save, requests.stop, bool(requests.logged)]
            )
        if logged:
            for values in reversed(world.all_gather_object(requests.logged)):
                trainer.log(values)
        trainer.save_requested = trainer.save_requested or bool(save)
        if stop and not trainer.progress.stopped_at:
            trainer.stop()
            trainer.reporter.say(f"the callback {self.name} stops the run at step {run.step}")
        requests.logged = {}
        requests.save = False
        requests.stop = False
