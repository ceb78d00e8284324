"""Gives large fp32 matmuls on AMD's AVX-512 cores to oneDNN, where MKL runs them at half speed.

torch only calls oneDNN for a matmul that may be rounded to bf16. Without AMX, oneDNN never makes
use of that permission. It is given call by call, because attention's many tiny matmuls would be
slower in oneDNN.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Each operator, with the position of the left factor among its arguments.
_OPERATORS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# Below this many multiplications, calling oneDNN takes longer than it saves.
_MIN_MULTIPLICATIONS = 1 << 21
# oneDNN compiles a kernel for each new shape, in about 0.5 ms, and keeps up to 1 GiB of them.
# From this many multiplications on, that pays even if the shape never comes again.
_MIN_FOR_ANY_SHAPE = 1 << 28
# Sizes that vary with the data, such as an expert's tokens, are seldom multiples of this.
_ROUND_SIZE = 32
_set_precision = functools.partial(torch._C._set_fp32_precision_setter, "mkldnn", "matmul")


def preferring_onednn(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which this thread's large matmuls go to oneDNN, if that is faster here.

    The choice is never timed, so a resumed run makes the same one.
    """
    return _replacing_kernels() if device.type == "cpu" and _pays() else contextlib.nullcontext()


@functools.cache
def _pays() -> bool:
    """Whether oneDNN is faster than MKL on this CPU, and just as precise."""
    return _is_amd_with_avx512() and torch.backends.mkldnn.is_available() and _keeps_all_digits()


@functools.cache
def _stock_kernels() -> list[tuple[str, Any, int]]:
    return [
        (overload, torch.library.get_kernel(f"aten::{overload}", "CPU"), left)
        for name, left in _OPERATORS.items()
        for overload in (name, f"{name}.out")
    ]


@contextlib.contextmanager
def _replacing_kernels() -> Iterator[None]:
    kernels = _stock_kernels()
    thread = threading.get_ident()
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for overload, kernel, left in kernels:
                route = functools.partial(_route, thread, kernel, left)
                library.impl(overload, route, "CPU", with_keyset=True)
        yield


def _route(
    thread: int, kernel: Any, left: int, keys: Any, *arguments: Tensor, **options: Any
) -> Tensor:
    a, b = arguments[left : left + 2]
    if _suits_onednn(a, b) and threading.get_ident() == thread:
        return _in_onednn(kernel.call_boxed, keys, *arguments, **options)
    return kernel.call_boxed(keys, *arguments, **options)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Goes by the shapes alone, not by which were seen before, so a resumed run rounds alike."""
    if a.dtype != torch.float32 or not b.ndim:
        return False
    may_vary = any(size % _ROUND_SIZE for size in (*a.shape[-2:], b.shape[-1]))
    return a.numel() * b.shape[-1] >= (_MIN_FOR_ANY_SHAPE if may_vary else _MIN_MULTIPLICATIONS)


def _in_onednn(function: Any, *arguments: Any, **options: Any) -> Tensor:
    before = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    _set_precision("bf16")
    try:
        return function(*arguments, **options)
    finally:
        _set_precision(before)


def _is_amd_with_avx512() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        words = file.read(4096).split()
        return "AuthenticAMD" in words and "avx512_bf16" in words and "amx_tile" not in words
    return False


def _keeps_all_digits() -> bool:
    """Whether oneDNN still computes in fp32 when it is allowed to round to bf16."""
    values = torch.linspace(1, 2, 64 * 64).view(64, 64)
    return torch.equal(_in_onednn(torch.mm, values, torch.eye(64)), values)
