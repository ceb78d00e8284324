"""Copies of a data set as it was before it was read, which can be read at no cost to it."""

import contextlib
import io
import os
import pickle
import stat
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.batching.workers import Forks

_MOST_OBJECTS = 200_000
_MOST_BYTES = 64 << 20
_SHARED = (type, types.FunctionType, types.ModuleType, nn.Module)


class Blueprint(pickle.Pickler):
    """Makes copies of a data set. Unlike `deepcopy`, it gives up on one that is large.

    Its bytes never leave the process.
    """

    def __init__(self, dataset: Any) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._shared: list[Any] = []
        self._objects = 0
        self._bytes = 0
        # False if it holds an open file, a running iterator or much data.
        self.is_whole = True
        try:
            self.dump(dataset)
        except Exception:
            self.is_whole = False
            self._file.truncate(0)
        self.clear_memo()

    def persistent_id(self, value: Any) -> int | None:
        """The number of a part that copies share, or None for one that is copied."""
        kind = type(value)
        self._objects += 1
        is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if isinstance(value, _SHARED) or kind.__module__ == "pyarrow.lib" or is_read_only:
            self._shared.append(value)
            return len(self._shared) - 1
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self._bytes += value.untyped_storage().nbytes()
        elif isinstance(value, np.ndarray | bytes | str):
            self._bytes += value.nbytes if isinstance(value, np.ndarray) else len(value)
        # A copy's finaliser would close or delete what the original still uses.
        if hasattr(kind, "__del__") or self._bytes > _MOST_BYTES or self._objects > _MOST_OBJECTS:
            raise pickle.PicklingError
        return None

    def copy(self) -> Any:
        """A new copy. The blueprint has to be whole."""
        shared = self._shared

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return shared[number]

        return Reader(io.BytesIO(self._file.getvalue())).load()


def private_copy(sample: Any) -> Any:
    """A copy that a `collate` may change in place, if one can be made."""
    blueprint = Blueprint(sample)
    return blueprint.copy() if blueprint.is_whole else sample


@contextlib.contextmanager
def in_a_fork(compute: Callable[[], int]) -> Iterator[Callable[[float], int | None]]:
    """Forks now, so that `compute` can later run as in a restart, and leave even globals alone.

    It yields a function that has the fork begin, and waits so many seconds for the result. That is
    None if there is none, as when the data set uses CUDA or a connection of this process.
    """
    ours, theirs = Pipe()
    child = Forks().Process(target=_answer, args=(compute, theirs, ours))
    with theirs:
        child.start()

    def result(seconds: float) -> int | None:
        with contextlib.suppress(EOFError, OSError):
            ours.send_bytes(b"")
            return int(ours.recv_bytes()) if ours.poll(seconds) else None
        return None

    try:
        with contextlib.suppress(EOFError):
            ours.recv_bytes()
        yield result
    finally:
        ours.close()
        child.kill()
        child.join()


def _answer(compute: Callable[[], int], pipe: Connection, parents: Connection) -> None:
    try:
        parents.close()
        sys.stdout = sys.stderr = io.StringIO()
        torch.set_num_threads(1)  # OpenMP's threads are the parent's.
        _leave_descriptors_alone(pipe.fileno())
        pipe.send_bytes(b"")
        pipe.recv_bytes()
        pipe.send_bytes(str(compute()).encode())
    finally:
        os._exit(0)


def _leave_descriptors_alone(kept: int) -> None:
    """Gives this fork its own position in each file, and none of its parent's sockets or pipes."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            mode = os.fstat(number := int(link.name)).st_mode
            if stat.S_ISREG(mode):
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            elif (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and number != kept:
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, number)
            os.close(own)
