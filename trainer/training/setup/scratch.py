"""What a node's ranks leave for those of the next round, in a file that the supervisor holds."""

import contextlib
import mmap
import os
import pickle
from typing import Any, Literal

Flag = Literal["wants_save", "data_is_stale"]
Record = Literal["manifest", "data"]
# The file is sparse.
_OFFSETS = {"wants_save": 0, "data_is_stale": 1, "manifest": 1 << 20, "data": 1 << 28}


class Scratch:
    """Flags that any rank may set, and records that one rank writes while no other reads them.

    The file has no name, so only this launch can have written its pickles. Without a `descriptor`,
    or with a full disk, nothing is kept.
    """

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor

    def __bool__(self) -> bool:
        return self._descriptor is not None

    def has(self, name: Flag | Record) -> bool:
        """Whether the flag is set, or the record is complete."""
        descriptor = self._descriptor
        return descriptor is not None and os.pread(descriptor, 1, _OFFSETS[name]) == b"y"

    def mark(self, name: Flag | Record, value: bool = True) -> None:
        """Sets or clears a flag, or a record's first byte."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, b"y" if value else b"n", _OFFSETS[name])

    def read(self, name: Record) -> Any:
        """Returns the record, or None if there is none."""
        if self._descriptor is None or not self.has(name):
            return None
        memory = mmap.mmap(self._descriptor, 0, offset=_OFFSETS[name])
        with memory, memoryview(memory)[1:] as content:
            return pickle.loads(content)

    def write(self, name: Record, value: Any) -> None:
        """Replaces the record, or removes it if `value` cannot be stored."""
        if self._descriptor is None:
            return
        self.mark(name, False)
        with contextlib.suppress(OSError, pickle.PicklingError, TypeError, AttributeError):
            with open(self._descriptor, "r+b", closefd=False) as file:
                file.seek(_OFFSETS[name] + 1)
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
            self.mark(name)
