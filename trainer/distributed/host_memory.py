"""Measures a node's memory, within the limits of its container or job. It imports no torch."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controller's name, which is empty under cgroup v2: the files of the limits and of the
# usage, and the prefix of the statistics that include a group's children.
_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


class _Limit(NamedTuple):
    total: int
    free: int


def total() -> int:
    """Returns this node's bytes of memory."""
    return min(limit.total for limit in _limits())


def free() -> int:
    """Returns the bytes that can still be taken. The page cache gives way, so it counts as free."""
    return min(limit.free for limit in _limits())


def _limits() -> Iterator[_Limit]:
    """The machine's, and those of this process's cgroup and of the groups above it."""
    machine = psutil.virtual_memory()
    yield _Limit(machine.total, machine.available)
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents) if controller in _FILES else ():
            folder = Path(f"{_CGROUPS}/{controller}{group}")
            limit_files, usage_file, prefix = _FILES[controller]
            for file in limit_files:
                with contextlib.suppress(OSError, ValueError):  # No limit reads as `max`.
                    if (limit := int((folder / file).read_text())) < machine.total:
                        yield _Limit(limit, limit - _in_use(folder, usage_file, prefix))


def _in_use(folder: Path, usage_file: str, prefix: str) -> int:
    """A cgroup's usage without its page cache. Some sandboxes show a limit and nothing else."""
    used = 0
    with contextlib.suppress(OSError):
        used = int((folder / usage_file).read_text())
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        used -= sum(int(statistics.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
    return used


def allocated() -> float:
    """Returns the bytes that Slurm has given the job on this node. No cgroup need enforce them."""

    def number(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    per_cpu = number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    per_gpu = number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return (number("MEM_PER_NODE") or per_cpu or per_gpu) * 2**20 or math.inf


def peak_resident() -> int:
    """Returns the most bytes that this process has had in memory."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class ProcessMemory:
    """Follows this process's private memory, which leaves out mapped files and shared memory."""

    def __init__(self) -> None:
        self._most_shared = 0
        self._peak = 0

    def below_peak(self) -> int:
        """The bytes that it has needed at some time and does not hold now, such as activations."""
        now = psutil.Process().memory_info()
        # The kernel keeps only the peak of both kinds together.
        self._most_shared = max(self._most_shared, getattr(now, "shared", 0))
        self._peak = max(self._peak, peak_resident() - self._most_shared)
        return max(0, self._peak - _private(now))

    def with_children(self) -> int:
        """The bytes that it holds now, together with its loader processes."""
        held = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                held += _private(process.memory_info())
        return held


def _private(info: tuple) -> int:
    return info[0] - getattr(info, "shared", 0)
