"""Turns off the parts of torch that the emulator cannot run, and puts CPU kernels in place."""

import ctypes
import functools

import torch

from . import attention, is_dry, kernels, library

_CYCLES_A_SECOND = 1.98e9


def install():
    torch.backends.cudnn.enabled = False
    if is_dry():
        attention.install_dry()
        _tell_sizes_of_splits()
        return
    kernels.install()
    # It has no stand-in, so attention in fp32 or with a mask takes the plain path.
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.cuda._sleep = _sleep
    # Triton's kernels cannot run. Dynamo and AOTAutograd still trace and partition every graph.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def _tell_sizes_of_splits():
    split = torch.distributed.ProcessGroup.split_group

    def split_group(parent, ranks, **options):
        ctypes.c_int.in_dll(library(), "emulatedNextSplitSize").value = len(ranks)
        return split(parent, ranks, **options)

    torch.distributed.ProcessGroup.split_group = split_group


def _sleep(cycles):
    """Keeps the current stream busy while the host runs ahead, as torch's own kernel does."""
    library().emulatedSleep(kernels.current_stream(), ctypes.c_double(cycles / _CYCLES_A_SECOND))
