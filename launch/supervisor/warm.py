"""The fork server: a process that has done the imports and has never touched CUDA."""

import multiprocessing
import multiprocessing.forkserver
import os

# Optimizers import torch._dynamo on first use, which takes as long as torch itself.
_ALWAYS = ["trainer.worker", "trainer.strategies.ddp", "torch._dynamo", "launch.supervisor.agent"]
_BY_STRATEGY = {
    "fsdp": "trainer.strategies.fsdp",
    "deepspeed": "trainer.strategies.deepspeed.preload",
}


def start(*strategies: str) -> None:
    """Returns at once, so the server imports while the supervisor does."""
    # Counts GPUs without initialising CUDA, which no fork survives.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    multiprocessing.set_forkserver_preload(
        _ALWAYS + [_BY_STRATEGY[name] for name in strategies if name in _BY_STRATEGY]
    )
    before = os.environ.get("PYTHONSAFEPATH")
    # Otherwise the server imports the user's own trainer.py from the working folder.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        if before is None:
            del os.environ["PYTHONSAFEPATH"]
