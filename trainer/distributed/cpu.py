"""Tunes the threads, the allocator and the scheduling of a rank that computes on the CPU."""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path

import psutil
import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def set_threads(count: int) -> None:
    """Sets the number of intra-op threads, through OpenMP where it can. MKL follows OpenMP.

    After `torch.set_num_threads` MKL is never again free to use fewer threads, even for the tiny
    matmuls inside a parallel kernel. That halves the speed of attention.
    """
    if torch.get_num_threads() != count:
        with contextlib.suppress(OSError, AttributeError):
            library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
            ctypes.CDLL(str(library)).omp_set_num_threads(count)
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse.

    By default it hands large blocks back to the kernel, so each step would fault them in anew.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, down to the limits that glibc would have grown to by itself."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def stop_preempting() -> None:
    """Switches this process's threads, and those that they start, to batch scheduling.

    When cores are full, gloo's waking threads otherwise preempt each other while they hold locks.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
