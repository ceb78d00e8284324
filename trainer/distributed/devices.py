"""Tunes the process for its device, and says what that device can do."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import torch

from trainer.config.schema.training import TrainConfig
from trainer.distributed import cpu, host_memory
from trainer.distributed.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    """Returns the dtype of `train.precision`.

    `auto` is fp32 on a CPU, and bf16 on a GPU, or fp16 before Ampere.
    """
    if config.precision != "auto":
        return DTYPES[config.precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def tune(config: TrainConfig, world: World) -> None:
    """Sets this process's threads, determinism, and TF32 and cuDNN options or CPU allocator."""
    cpu.set_threads(_threads(world.local_size))
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if world.device.type == "cuda":
        # Whoever asks for fp32 by name wants all its digits.
        tf32 = config.precision != "fp32"
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = tf32
        torch.backends.cudnn.benchmark = not config.deterministic
    else:
        cpu.keep_freed_memory()


def cores() -> int:
    """Returns how many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def _threads(local_ranks: int) -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets 1 when the user has set nothing, which leaves most cores idle.
    from_torchrun = wanted == "1" and local_ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if wanted.isdigit() and int(wanted) and not from_torchrun:
        return int(wanted)
    return max(1, cores() // local_ranks)


def describe(device: torch.device) -> str:
    """Returns the GPU's product name, or "CPU" for any other device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def arithmetic(device: torch.device) -> str:
    """Names the device's kind of arithmetic: the GPU's product, or the CPU's instruction set.

    Devices for which this is the same round element-wise work alike.
    """
    return describe(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()


def gpu_uuid(device: torch.device) -> str | None:
    """Returns the GPU's UUID as NVML spells it, or None for a CPU."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def total_memory(world: World) -> int:
    """Returns the bytes that one rank can count on: its GPU's, or its part of the host's."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return host_memory.total() // world.local_size


def peak_memory(device: torch.device) -> int:
    """Returns this process's peak in bytes: of allocated GPU memory, or of resident host memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return host_memory.peak_resident()


# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
}


def data_sheet_tflops(device: torch.device) -> float | None:
    """Returns the GPU's dense 16-bit TFLOP/s from its data sheet, or None if that is not known."""
    name = describe(device)
    for product, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"{product}(?!\d)", name):  # An RTX A1000 is no A100.
            return tflops
    return None


def peak_flops(world: World, dtype: torch.dtype) -> float:
    """Returns one rank's matmul FLOP/s, the denominator of MFU: the data sheet's, else measured."""
    device = world.device
    if device.type == "cuda":
        known = data_sheet_tflops(device) if dtype != torch.float32 else None
        return known * 1e12 if known else _measure_gpu(dtype, device)
    # One thread, because a pool that has just woken gives a tenth of its speed at random.
    threads = torch.get_num_threads()
    cpu.set_threads(1)
    per_core = _measure(384, torch.float32, device)
    cpu.set_threads(threads)
    return per_core * min(threads, cores() / world.local_size)


def _measure_gpu(dtype: torch.dtype, device: torch.device) -> float:
    """Measures FLOP/s on ever larger matrices, until a matmul is long enough to hide its launch."""
    for size in (512, 1024, 2048, 4096, 8192):
        rate = _measure(size, dtype, device)
        if 2 * size**3 / rate > 2e-3:
            break
    return rate


def _measure(size: int, dtype: torch.dtype, device: torch.device) -> float:
    """Returns the FLOP/s of the fastest of ten square matmuls."""
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    best = float("inf")
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
