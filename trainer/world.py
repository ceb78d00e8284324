"""This rank's place among the others, and the small messages between them."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer import host
from trainer.errors import InputError
from trainer.settings.arguments import launched

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    # Always gloo: messages between hosts never wait for a GPU.
    control: dist.ProcessGroup | None = None

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor on this rank's device over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises on every rank the `InputError` of any. The block must hold no collective."""
        mine = None
        try:
            yield
        except InputError as error:
            mine = error
        messages = self.gather(mine and str(mine))
        if mine:
            raise mine
        for message in filter(None, messages):
            raise InputError(message)


@functools.cache
def store() -> dist.Store:
    if not launched():
        return dist.HashStore()
    shared, _, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, and gloo hangs on the last attempt's addresses.
    # Restart counts differ between nodes, so they can only separate the attempts of one node.
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else "0"
    return dist.PrefixStore(f"pitstop/{attempt}", shared)


def join(device_choice: str) -> World:
    """Joins the process group, or adopts the one that the user's script has made."""
    size = int(os.environ["WORLD_SIZE"]) if launched() else 1
    rank = int(os.environ["RANK"]) if launched() else 0
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    local_rank = int(os.environ.get("LOCAL_RANK", rank)) if size > 1 else 0
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size)) if size > 1 else 1
    device = choose_device(device_choice, local_rank)
    if not dist.is_initialized():
        if local_size == size and os.path.exists("/sys/class/net/lo"):  # noqa: PTH110
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if device.type == "cpu" and size > 1:
            host.stop_preempting()
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store(),
            rank=rank,
            world_size=size,
            device_id=device if device.type == "cuda" else None,
        )
        atexit.register(leave)
    control: Any = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    return World(rank, size, local_rank, local_size, device, control)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    store.cache_clear()


def choose_device(choice: str, local_rank: int) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if local_rank >= count:
        raise InputError(
            f"local rank {local_rank} has no GPU: this node shows {count}; "
            "start fewer ranks, or set train.device=cpu"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
