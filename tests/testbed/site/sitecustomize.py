"""Makes starts, forks and exits cheaper in every Python process of the tests.

The suites start hundreds of processes that import torch, and fork thousands of ranks.
"""

import gc
import importlib._bootstrap
import itertools
import os
import sys

_MADV_COLLAPSE = 25
_PID = os.getpid()
_forks = itertools.count(1)


def _freeze_imports(phase, _):
    """Modules last. Walking torch's objects takes a third of its import, and most of an exit."""
    # A fork imports in mid-run, where it would freeze tensors too.
    if phase == "stop" and importlib._bootstrap._module_locks and os.getpid() == _PID:
        gc.freeze()


def _use_huge_pages():
    """Halves the cost of a fork, in a process that has shown that it forks often."""
    if next(_forks) == 30 and "multiprocessing.forkserver" in " ".join(sys.orig_argv):
        import ctypes

        with open("/proc/self/maps") as maps:  # noqa: PTH123
            for span, mode, _, _, inode, *_ in list(map(str.split, maps)):
                start, end = (int(address, 16) for address in span.split("-"))
                if (mode, inode) == ("rw-p", "0"):
                    where = map(ctypes.c_size_t, (start, end - start))
                    ctypes.CDLL(None).madvise(*where, _MADV_COLLAPSE)


gc.set_threshold(50_000)
gc.callbacks.append(_freeze_imports)
if sys.platform == "linux":
    os.register_at_fork(before=_use_huge_pages)
