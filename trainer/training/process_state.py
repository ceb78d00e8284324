"""Leaves the process of a script that calls `trainer.train` as it was."""

import contextlib
import gc
import os
import random
import sys
from collections.abc import Iterator

import numpy as np
import torch

from trainer.distributed import cpu


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    """On exit, restores what training sets for the whole process, such as RNGs and threads."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        undo.callback(cpu.set_threads, torch.get_num_threads())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        if torch.cuda.is_available():
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(_restore_environ, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(cpu.release_freed_memory)
        undo.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def unfrozen_again(model: object) -> Iterator[None]:
    """Lets the parameters that `param_groups` freezes in a script's own model train again."""
    own = model.parameters() if isinstance(model, torch.nn.Module) else ()
    trainable = [parameter for parameter in own if parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _restore_environ(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
