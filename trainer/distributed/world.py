"""Joins the process group, and passes small messages between the ranks."""

import atexit
import contextlib
import datetime
import functools
import itertools
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from trainer.config.arguments import launched
from trainer.distributed import allocator, cpu, messages, transport
from trainer.run.directory import RunDir
from trainer.run.secret import run_secret
from trainer.utils.channel import SECRET_VARIABLE, allow_many_sockets
from trainer.utils.errors import InputError

T = TypeVar("T")
# The run id under a launcher that makes a new store for each attempt.
FRESH_STORE = "pitstop"
_launch_times = itertools.count()
_CONNECT_LAZILY = "TORCH_GLOO_LAZY_INIT"
# The timeout of collectives. Telling a slow save from a stuck one is the watchdog's job.
_TIMEOUT = datetime.timedelta(days=1)


@dataclass(frozen=True)
class World:
    """This rank's place among the others, its device, and the collectives for small messages."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    # Always gloo: messages between hosts never wait for a GPU.
    control: dist.ProcessGroup | None = None
    # Signs the objects that the ranks exchange.
    secret: str = field(default="", repr=False)

    @property
    def node(self) -> int:
        """The number of this rank's node."""
        return self.rank // self.local_size

    def broadcast_object(self, value: T) -> T:
        """Returns rank 0's `value` on every rank."""
        if self.size == 1:
            return value
        own = b"" if self.rank else messages.pack(value, self.secret)
        message = messages.broadcast(own, self.control)
        return messages.unpack(message, self.secret) if self.rank else value

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's `value`, in the order of the ranks.

        It gathers and broadcasts, because gloo's all-gather would pass them round a ring.
        """
        return self.broadcast_object(self.gather_object(value))

    def gather_object(self, value: T) -> list[T]:
        """Returns every rank's `value` on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        gathered = messages.gather(messages.pack(value, self.secret), self.control)
        return [messages.unpack(message, self.secret) for message in gathered]

    def gather_distinct(self, named: dict[str, T]) -> dict[str, T]:
        """Merges the ranks' dictionaries on rank 0. Only the lowest rank with a name sends it."""
        senders: dict[str, int] = {}
        for rank, names in enumerate(self.gather_object(list(named))):
            for name in names:
                senders.setdefault(name, rank)
        senders = self.broadcast_object(senders)
        mine = {name: value for name, value in named.items() if senders[name] == self.rank}
        return {name: value for part in self.gather_object(mine) for name, value in part.items()}

    def gather_numbers(self, numbers: Sequence[float]) -> torch.Tensor:
        """Gathers `numbers` into a tensor: on rank 0 a row for each rank, on the others no rows."""
        return self.gather_numbers_async(numbers)()

    def gather_numbers_async(self, numbers: Sequence[float]) -> Callable[[], torch.Tensor]:
        """Starts `gather_numbers` without waiting, and returns a function that waits for it."""
        row = torch.tensor(numbers, dtype=torch.float64)
        rows = row.repeat(0 if self.rank else self.size, 1)
        work = None
        if self.size > 1:
            work = dist.gather(row, list(rows) or None, dst=0, group=self.control, async_op=True)

        def wait() -> torch.Tensor:
            if work:
                work.wait()
            return rows

        return wait

    def all_reduce_max(self, numbers: list[float]) -> list[float]:
        """Returns the maximum of each number over all ranks.

        It gathers and broadcasts, because gloo's all-reduce would pass the numbers round a ring.
        """
        if self.size == 1:
            return numbers
        rows = self.gather_numbers(numbers)
        largest = rows.new_empty(len(numbers)) if self.rank else rows.amax(0)
        dist.broadcast(largest, src=0, group=self.control)
        return largest.tolist()

    def any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. All ranks call it together."""
        return bool(self.all_reduce_max([flag])[0])

    def with_own_group(self) -> "World":
        """Returns a copy with a new control group, for use by another thread."""
        return replace(self, control=control_group() if self.size > 1 else None)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor on this rank's device over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def barrier(self) -> None:
        """Waits until all ranks have called it. It does not wait for their GPUs."""
        if self.size > 1:
            dist.barrier(group=self.control)

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raises on every rank the `InputError` of any. The block must hold no collective."""
        local_error = None
        try:
            yield
        except InputError as error:
            local_error = error
            local_error.rank = self.rank
        found = list(filter(None, self.gather_object(local_error)))
        if found:
            nodes = {(error.rank or 0) // self.local_size for error in found}
            found[0].on_several_nodes = len(nodes) > 1
        if first := self.broadcast_object(found[0] if found else None):
            raise first from (local_error.__cause__ if local_error else None)


@functools.cache
def store() -> dist.Store:
    """Returns the key-value store through which the ranks of this attempt find each other."""
    if not launched():
        return dist.HashStore()
    shared, rank, size = next(dist.rendezvous("env://"))
    fresh = os.environ.get("TORCHELASTIC_RUN_ID") == FRESH_STORE
    return shared if fresh else dist.PrefixStore(_agree_on_prefix(shared, rank, size), shared)


def launch_time() -> float:
    """When rank 0's launcher began, which its restarts do not change. All ranks get the same."""
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    call = next(_launch_times)
    # A second later for each run of one script, or they would share a folder.
    own = psutil.Process(os.getppid()).create_time() + call if by_torchrun else time.time()
    if dist.is_initialized():
        shared = torch.tensor(own, dtype=torch.float64)
        group = control_group()  # NCCL's ranks may have no GPU yet.
        dist.broadcast(shared, src=0, group=group)
        dist.barrier(group)
        dist.destroy_process_group(group)
        return shared.item()
    if os.environ["RANK"] == "0":
        store().set(f"launch_time/{call}", str(own))
    return float(store().get(f"launch_time/{call}"))


def _agree_on_prefix(shared: dist.Store, rank: int, size: int) -> str:
    """Returns a prefix for the store's keys that is new, and the same on all ranks.

    torchrun keeps its store across restarts, and gloo hangs on the last attempt's addresses.
    Restart counts differ between nodes. So each rank asks under a new name, and rank 0 answers.
    """
    name = f"pitstop/{secrets.token_hex(8)}"
    if rank:
        shared.set(f"pitstop/asks/{rank}", name)
        name = shared.get(name).decode()
        shared.add(f"{name}/agreed", 1)
        return name
    keys = [f"pitstop/asks/{other}" for other in range(1, size)]
    answered: set[bytes] = set()
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    while shared.add(f"{name}/agreed", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not all ranks have started")
        for asker in set(shared.multi_get(keys)) - answered:
            shared.set(asker.decode(), name)
            answered.add(asker)
        time.sleep(0.005)
    return name


def init_world(device_choice: str, run_dir: str | None = None) -> World:
    """Joins the process group, or adopts the one that the user's script has made.

    Ranks on several nodes that were given no secret find one in `run_dir`.
    """
    size = int(os.environ["WORLD_SIZE"]) if launched() else 1
    rank = int(os.environ["RANK"]) if launched() else 0
    if dist.is_initialized():
        rank = dist.get_rank()
        size = dist.get_world_size()
    local_rank = int(os.environ.get("LOCAL_RANK", rank)) if size > 1 else 0
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size)) if size > 1 else 1
    device = choose_device(device_choice, local_rank)
    if not dist.is_initialized():
        if local_size == size and os.path.exists("/sys/class/net/lo"):  # noqa: PTH110
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if device.type == "cpu" and size > 1:
            cpu.stop_preempting()
        if size > 1:
            allow_many_sockets()
            _leave_timeouts_to_the_watchdog()
            # NCCL's flight record then tells which GPU has not started a collective.
            os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
        speaks_for_node = device.type == "cuda" and size > local_size and not local_rank
        with transport.watching() if speaks_for_node else contextlib.nullcontext():
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=store(),
                rank=rank,
                world_size=size,
                device_id=device if device.type == "cuda" else None,
            )
        atexit.register(destroy_world)
    control = None if dist.get_backend() == "gloo" else control_group()
    secret = _secret(run_dir, control) if size > 1 else run_secret(None)
    return World(rank, size, local_rank, local_size, device, control, secret)


def _secret(run_dir: str | None, control: dist.ProcessGroup | None) -> str:
    """What the ranks sign their messages with. If it is empty, they can exchange only numbers."""
    if os.environ.get(SECRET_VARIABLE):
        return run_secret(None)
    size = str(dist.get_world_size())
    # Not every launcher says whether the ranks share a node.
    if os.environ.get("LOCAL_WORLD_SIZE", None if run_dir else size) == size:
        return messages.secret_of_node(control)
    if not run_dir:
        return ""
    try:
        return run_secret(RunDir(run_dir))
    except OSError as error:
        raise InputError(
            f"cannot keep the ranks' secret in run.dir={run_dir}: {error.strerror}; "
            f"make it writable, or give all ranks the same {SECRET_VARIABLE}"
        ) from None


def control_group() -> Any:
    """Makes a gloo group of all ranks, in which two connect only once they exchange something.

    By default all pairs connect at once. Our messages need only rank 0 and a few neighbours.
    """
    is_ours = _CONNECT_LAZILY not in os.environ
    os.environ.setdefault(_CONNECT_LAZILY, "1")
    try:
        return dist.new_group(backend="gloo", timeout=_TIMEOUT)
    finally:
        if is_ours:
            del os.environ[_CONNECT_LAZILY]


def _leave_timeouts_to_the_watchdog() -> None:
    """Raises torch's default timeouts for process groups to a day.

    NCCL would abort a rank after 10 minutes of a peer's compiling, and name no culprit. The
    engines' groups take torch's default, and not the world's timeout.
    """
    defaults = {"default_pg_timeout": _TIMEOUT, "default_pg_nccl_timeout": _TIMEOUT}
    vars(dist.distributed_c10d).update(defaults)


def destroy_world() -> None:
    """Destroys the process groups, or aborts NCCL's after an uncaught exception."""
    if dist.is_initialized() and dist.get_backend() == "nccl" and hasattr(sys, "last_value"):
        # After a crash, an orderly end would wait for collectives that never finish.
        dist.distributed_c10d._abort_process_group()
    elif dist.is_initialized():
        dist.destroy_process_group()
    store.cache_clear()


def choose_device(choice: str, local_rank: int) -> torch.device:
    """Returns this rank's device for `train.device`, and makes a GPU the current one."""
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if local_rank >= count:
        raise InputError(
            f"local rank {local_rank} has no GPU: this node shows {count}; "
            "start fewer ranks, or set train.device=cpu"
        )
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    allocator.use_expandable_segments(device)
    return device
