"""Training from a Python script."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from trainer.config.arguments import launched, require_launcher
from trainer.distributed import world
from trainer.run.launch_time import with_one_time
from trainer.run.stored_config import FROM_PYTHON, compose_or_reuse
from trainer.training import process_state, worker
from trainer.training.callbacks.user import name_callbacks
from trainer.training.result import Result
from trainer.training.setup.components import UserObjects
from trainer.utils.errors import EXIT_INTERRUPTED, InputError
from trainer.utils.signals import StopFlag


class _Interrupted(SystemExit, KeyboardInterrupt):
    """Ctrl-C has ended training. A script that does not catch it exits with the code."""


def train(
    *overrides: str,
    model: nn.Module | Callable[[], nn.Module] | None = None,
    data: Any = None,
    task: Any = None,
    config_dir: str | None = None,
    callbacks: Sequence[Any] = (),
) -> Result:
    """Trains in this process: alone, or as one rank if torchrun started it.

    `overrides` are those of `pitstop train`. `model` is a module, or a function that builds one
    under `train.seed`. `data` is a data set or a `(train, val)` pair of them, and `task` a loss.
    Each one left out comes from the config. `callbacks` are called after those of the config.
    Bad config or input raises `InputError`. After a signal it saves and raises `SystemExit(75)`,
    and after an interrupt `KeyboardInterrupt`.
    """
    if not isinstance(callbacks, list | tuple):
        raise InputError("callbacks has to be a list, such as callbacks=[MyCallback()]")
    given = UserObjects(model, data, task, name_callbacks(callbacks))
    sections = [key for key in ("model", "data", "task") if getattr(given, key) is not None]
    sections += [f"callbacks.{name}" for name in given.callbacks]
    target_overrides = [f"{section}._target_={FROM_PYTHON}" for section in sections]
    config = with_one_time(
        lambda launch: compose_or_reuse([*overrides, *target_overrides], config_dir, launch=launch),
        world.launch_time,
    )
    if not dist.is_initialized():
        require_launcher(config.launch)
    # The process group outlives this call if a launcher or the script made it, since the script
    # may go on using it, and if the model is sharded, since the model needs it.
    owns_process_group = not (dist.is_initialized() or launched()) and config.strategy.name == "ddp"
    stop = StopFlag()
    with process_state.process_restored(), process_state.unfrozen_again(model):
        try:
            result = worker.run(config, given, stop=stop)
        finally:
            if owns_process_group:
                world.destroy_world()
    if result is None and stop.by_interrupt:
        # IPython would take a `SystemExit` for an attempt to leave it.
        raise KeyboardInterrupt if "IPython" in sys.modules else _Interrupted(EXIT_INTERRUPTED)
    if result is None:
        raise SystemExit(EXIT_INTERRUPTED)
    return result
