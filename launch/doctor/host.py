"""The facts about this node that need no device."""

import contextlib
import os
import resource
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

from launch.doctor import site
from launch.supervisor import network
from trainer.run import environment
from trainer.utils.mounts import mount_of

_WRITTEN_MIB = 128


def facts(folder: Path, quick: bool) -> dict[str, Any]:
    """Returns this node's versions, RDMA ports, limits and the storage under `folder`.

    With `quick`, the write speed is not measured.
    """
    shm = shutil.disk_usage("/dev/shm").free / 2**30 if Path("/dev/shm").is_dir() else None
    _, hard_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    ports = network.ports()
    return {
        "host": socket.gethostname(),
        "versions": {k: v for k, v in environment.versions().items() if k != "platform"},
        "ports": [vars(port) for port in ports],
        "shm_gib": shm,
        # The ranks raise the soft limit on files, but NCCL does not raise that on locked memory.
        "open_files": _limit(hard_open_files),
        "locked_bytes": _limit(soft_locked_bytes),
        "storage": _storage(folder, quick),
        "site": site.problems(folder, [p.name for p in ports if p.state == "ACTIVE"], quick),
    }


def _limit(value: int) -> int | None:
    return None if value == resource.RLIM_INFINITY else value


def _storage(folder: Path, quick: bool) -> dict[str, Any]:
    path = folder.resolve()
    path = next(place for place in (path, *path.parents) if place.exists())
    found: dict[str, Any] = {"path": str(folder), "type": mount_of(path).type or None}
    with contextlib.suppress(OSError):
        found["free_gib"] = shutil.disk_usage(path).free / 2**30
    try:
        return found if quick else found | {"gb_per_s": _write_speed(path)}
    except OSError as error:
        return found | {"error": error.strerror}


def _write_speed(folder: Path) -> float:
    block = os.urandom(1 << 20)
    written = 0
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.monotonic()
        while written < _WRITTEN_MIB << 20 and time.monotonic() - start < 3:
            written += file.write(block)
        os.fsync(file.fileno())
        return written / 1e9 / (time.monotonic() - start)
