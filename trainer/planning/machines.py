"""Describes the hardware to plan for, with a figure for everything that the estimates need."""

import functools
import importlib.resources
import re
from dataclasses import dataclass
from typing import Any

import yaml

from trainer.config.schema.hardware import HardwareConfig

# Figures for one rank. They only order the layouts: measuring would let a restart choose another.
_CPU = {
    "tflops": 0.1,
    "matmul_share": 1,
    "attention_share": 0.5,
    "memory_speed": 20,
    "link_speed": 1,
    "fabric_speed": 0.5,
    "storage_speed": 0.3,
}
_UNKNOWN_GPU = {
    "tflops": 100,
    "matmul_share": 0.6,
    "attention_share": 0.4,
    "memory_speed": 800,
    "link_speed": 16,
    "fabric_speed": 3,
    "storage_speed": 1,
    "memory_gib": 24,
}


@dataclass(kw_only=True)
class Machine(HardwareConfig):
    """The config section `cluster`, with a value for each key that an estimate cannot lack."""

    gpu: str
    tflops: float
    matmul_share: float
    attention_share: float
    memory_gib: float
    memory_speed: float
    link_speed: float
    fabric_speed: float
    storage_speed: float
    # Whether its speed is a mere guess.
    guessed: bool = False

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU, and not a rank on the CPU."""
        return self.gpu != "CPU"

    @property
    def usable_gib(self) -> float:
        """The memory that the allocator may reserve.

        Up to 3 GiB go to the CUDA context and NCCL's buffers, and 3% allow for an estimate's error.
        """
        if not self.is_gpu:
            return 0.9 * self.memory_gib
        return 0.97 * self.memory_gib - min(3, 0.1 * self.memory_gib)

    @property
    def clock(self) -> float:
        """The fraction of the full clock rate under a power limit. Power goes with its cube."""
        if not (self.power_limit and self.rated_watts):
            return 1
        return min(1, self.power_limit / self.rated_watts) ** (1 / 3)


def describe(cluster: HardwareConfig) -> Machine:
    """Returns the machine that `cluster` describes.

    What it leaves out comes from the built-in description of its kind, or else from defaults.
    """
    name = cluster.gpu or "CPU"
    built_in: dict[str, Any] = next(
        (entry for entry in built_in_kinds() if is_of_kind(name, entry["gpu"])), {}
    )
    given = {key: value for key, value in vars(cluster).items() if value is not None}
    figures: Any = (_CPU if name == "CPU" else _UNKNOWN_GPU) | built_in | given
    return Machine(**figures | {"gpu": name}, guessed="tflops" not in built_in | given)


@functools.cache
def built_in_kinds() -> list[dict[str, Any]]:
    """The contents of the files in `configs/cluster`."""
    files = importlib.resources.files("trainer.configs").joinpath("cluster").iterdir()
    return [yaml.safe_load(file.read_text()) for file in files]


def is_of_kind(name: str, kind: str) -> bool:
    """Whether the device called `name` is a `kind`, such as H100. An RTX A1000 is no A100."""
    return bool(re.search(rf"(?i){re.escape(kind)}(?!\d)", name))
