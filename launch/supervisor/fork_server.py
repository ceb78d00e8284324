"""The fork server: a process that has done the imports and has never touched CUDA."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal

from trainer.config.schema import Config
from trainer.utils.signals import STOP_SIGNALS

# Optimizers import torch._dynamo on first use, which takes as long as torch itself.
_ALWAYS_PRELOADED = [
    "trainer.training.worker",
    "trainer.strategies.ddp",
    "torch._dynamo",
    "launch.supervisor.ranks",
    "trainer.models.llama",
    "trainer.models.attention.flash",
    "trainer.data.formats.text",
    "rich.progress",
    "launch.workloads.training",
]
_PRELOADED_BY_NAME = {
    "fsdp": "trainer.strategies.fsdp",
    "auto": "trainer.strategies.fsdp",
    "deepspeed": "trainer.strategies.deepspeed.preload",
    "torchvision": "trainer.data.formats.torchvision",
    "images": "trainer.data.formats.images",
    "webdataset": "trainer.data.formats.webdataset",
    "hf": "launch.supervisor.preload_hf",
    "s3": "s3fs",
    "compile": "launch.supervisor.preload_compiler",
}


def needs(config: Config) -> list[str]:
    """Names the config's strategy, model, data, compiler and storage, for `start` to preload."""
    names = [getattr(part, "name", "") for part in (config.strategy, config.model, config.data)]
    names += ["compile"] if config.train.compile else []
    return [*names, (config.checkpoint.dir or "").partition("://")[0]]


def start(*names: str) -> None:
    """Starts the fork server, and has it preload the modules for `names`.

    It returns at once, so that the server does its imports while the supervisor does its own.
    """
    # Counts GPUs without initialising CUDA, which no fork survives.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    wanted = [_PRELOADED_BY_NAME[name] for name in names if name in _PRELOADED_BY_NAME]
    multiprocessing.set_forkserver_preload(
        [*_ALWAYS_PRELOADED, *wanted, "launch.supervisor.preload_last"]
    )
    before = os.environ.get("PYTHONSAFEPATH")
    # Otherwise the server imports the user's own trainer.py from the working folder.
    os.environ["PYTHONSAFEPATH"] = "1"
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        for helper in (multiprocessing.resource_tracker, multiprocessing.forkserver):
            # A scheduler signals every process of a job. The helpers inherit this mask and keep it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            helper.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if before is None:
            del os.environ["PYTHONSAFEPATH"]
        else:
            os.environ["PYTHONSAFEPATH"] = before
