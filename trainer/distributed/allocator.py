"""Sets up CUDA's caching allocator."""

import os

import torch

_USERS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def use_expandable_segments(device: torch.device) -> None:
    """Turns expandable segments on, unless the user has configured the allocator.

    With fixed segments, a large run reserves up to a tenth more than it allocates.
    """
    if any(map(os.environ.get, _USERS_VARIABLES)):
        return
    # torch may have read those variables by now, as in a fork of the fork server.
    configure = torch._C._accelerator_setAllocatorSettings
    configure("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:
        if "not supported" not in str(error):
            raise
        configure("expandable_segments:False")  # Some vGPUs cannot map virtual memory.
