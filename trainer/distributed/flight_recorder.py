"""Reads how far this rank's collectives have come. All use of torch's private counters is here."""

import contextlib
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_c10d: Any = torch._C._distributed_c10d


class CollectiveProgress(NamedTuple):
    """How far this rank has come in its collectives.

    Under NCCL the host only enqueues collectives, so this tells what the GPU has done.
    """

    # How many have started in each group.
    started: dict[str, int]
    # Whether the host has enqueued one that has not completed, and whether that one has started.
    enqueued: bool = False
    running: bool = False


def progress() -> CollectiveProgress:
    """Reads this rank's counts of collectives. Any thread may call it, and it waits for none."""
    record = _flight_record(unfinished=True)
    flight = pickle.loads(record) if record else {}
    status = flight.get("pg_status", {})
    started = {}
    # The main thread may be making or destroying a group.
    with contextlib.suppress(RuntimeError, AttributeError, KeyError, ValueError):
        groups: dict[Any, Any] = dist.distributed_c10d._world.pg_map
        for group in list(groups):
            if dist.get_backend(group) == "nccl":
                counts = status.get(str(group._get_backend(torch.device("cuda")).uid), {})
                # Starts are not seen if the user has turned TORCH_NCCL_ENABLE_TIMING off.
                kinds = ("last_started_collective", "last_completed_collective")
                count = max(0, *(int(counts.get(kind, 0)) for kind in kinds))
            else:
                count = group._get_sequence_number_for_group()
            started[f"{group.group_name}/{min(dist.get_process_group_ranks(group))}"] = count
    states = {entry["state"] for entry in flight.get("entries", [])}
    return CollectiveProgress(started, bool(states - {"completed"}), "started" in states)


def dump_flight_record(path: Path) -> None:
    """Writes NCCL's last collectives, as `torchfrtrace` reads them."""
    if record := _flight_record():
        path.write_bytes(record)


def _flight_record(unfinished: bool = False) -> bytes | None:
    if not dist.is_initialized() or dist.get_backend() != "nccl":
        return None
    return _c10d._dump_nccl_trace(includeStackTraces=not unfinished, onlyActive=unfinished)
