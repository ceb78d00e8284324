"""Training from a Python script."""

from collections.abc import Callable
from typing import Any

from torch import nn

from trainer import worker
from trainer.errors import EXIT_INTERRUPTED
from trainer.plain import Given
from trainer.settings.compose import compose

# Stands as `_target_` in the stored config for a part that no config can rebuild.
FROM_PYTHON = "<python>"


def train(
    *overrides: str,
    model: nn.Module | Callable[[], nn.Module] | None = None,
    data: Any = None,
    task: Any = None,
    config_dir: str | None = None,
) -> worker.Result:
    """Trains in this process: alone, or as one rank if torchrun started it.

    `overrides` are those of `pitstop train`. `model` is a module, or a function that builds one
    under `train.seed`. `data` is a data set or a `(train, val)` pair of them, and `task` a loss.
    Each one left out comes from the config. Bad config or input raises `InputError`.
    After a signal it saves and raises `SystemExit(75)`.
    """
    given = Given(model, data, task)
    marks = [
        f"{key}._target_={FROM_PYTHON}" for key, part in vars(given).items() if part is not None
    ]
    result = worker.run(compose([*overrides, *marks], config_dir), given)
    if result is None:
        raise SystemExit(EXIT_INTERRUPTED)
    return result
