"""Imports the heavy dependencies that are not installed by default."""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

from trainer.utils.errors import InputError

_EXTRAS = {
    "transformers": "hf",
    "huggingface_hub": "hf",
    "safetensors": "hf",
    "peft": "hf",
    "bitsandbytes": "nf4",
    "datasets": "datasets",
    "pyarrow": "parquet",
    "soundfile": "audio",
    "soxr": "audio",
    "prometheus_client": "prometheus",
    "tensorboard": "tensorboard",
    "s3fs": "s3",
    "gcsfs": "gcs",
    "adlfs": "azure",
    "aiohttp": "http",
    "torchao": "float8",
    "compression": "zstd",
    "backports": "zstd",
}


def check(module: str, needed_by: str) -> None:
    """Raises `InputError`, with the command that installs it, if `module` is missing.

    It imports nothing but the module's parents.
    """
    with contextlib.suppress(ModuleNotFoundError):
        if sys.modules.get(module) or importlib.util.find_spec(module):
            return
    command = f"pip install '.[{_EXTRAS[module.partition('.')[0]]}]'"
    raise InputError(f"{needed_by} needs {module}; in Pitstop's checkout run: {command}")


def require(module: str, needed_by: str) -> Any:
    """Imports an optional `module`, or raises `InputError` with the command that installs it."""
    check(module, needed_by)
    return importlib.import_module(module)
