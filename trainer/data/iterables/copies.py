"""Copies of a data set as it was before it was read, which can be read at no cost to it."""

import contextlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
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


@contextlib.contextmanager
def in_a_fork(compute: Callable[[], int]) -> Iterator[Callable[[float], int | None]]:
    """Calls `compute` in another process, as a restart would, and so leaves even globals alone.

    It yields a function that waits so many seconds for the result. That is None if there is none,
    as when the data set uses CUDA.
    """
    ours, theirs = Pipe(duplex=False)
    child = Forks().Process(target=_answer, args=(compute, theirs))
    with theirs:
        child.start()

    def result(seconds: float) -> int | None:
        with contextlib.suppress(EOFError):
            return int(ours.recv_bytes()) if ours.poll(seconds) else None
        return None

    try:
        yield result
    finally:
        ours.close()
        child.kill()
        child.join()


def _answer(compute: Callable[[], int], pipe: Connection) -> None:
    try:
        sys.stdout = sys.stderr = io.StringIO()
        torch.set_num_threads(1)  # OpenMP's threads are the parent's.
        pipe.send_bytes(str(compute()).encode())
    finally:
        os._exit(0)
