"""Runs the one CUDA kernel of bitsandbytes that training uses by its CPU kernel."""

import torch

from . import is_active, kernels


class Kernel:
    """A callback, so that only the runs that name it import that library."""

    def __init__(self):
        import bitsandbytes  # noqa: F401

        if is_active():
            operator = torch.ops.bitsandbytes.dequantize_4bit.default
            self.library = torch.library.Library("bitsandbytes", "IMPL")
            kernel = kernels._on_cpu(operator, "dequantize_4bit")
            self.library.impl(operator, kernel, "CUDA", allow_override=True)

    def on_step(self, run):
        pass
