"""What a run ran on."""

import contextlib
import importlib.metadata
import platform
import subprocess
from typing import Any

_PACKAGES = ("pitstop", "torch", "torchvision", "deepspeed", "hydra-core", "numpy", "wandb")


def describe(hardware: dict[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "versions": versions,
        "git_commit": _git_commit(),
        "platform": platform.platform(),
        "hardware": hardware,
    }


def _git_commit() -> str | None:
    """Of the working folder, where the user's code lies; ends in `-dirty` if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
