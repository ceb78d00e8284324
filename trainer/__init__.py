"""Pitstop's Python API. Exports are lazy, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api import train
    from trainer.models.plan import SplitPlan
    from trainer.scripts.api import attach
    from trainer.training.result import Result
    from trainer.utils.errors import InputError

__all__ = ["InputError", "Result", "SplitPlan", "attach", "train"]
_MODULE_OF = {
    "InputError": "trainer.utils.errors",
    "Result": "trainer.training.result",
    "SplitPlan": "trainer.models.plan",
    "attach": "trainer.scripts.api",
    "train": "trainer.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
