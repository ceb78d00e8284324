"""The fork server: a process that has done the imports and has never touched CUDA."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.reduction
import multiprocessing.resource_tracker
import os
import pkgutil
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from trainer.config.schema import Config
from trainer.utils.signals import STOP_SIGNALS, die_with_parent

# Takes the names that `start` is given to the fork server's `preload_libraries`.
NAMES_VARIABLE = "PITSTOP_PRELOAD"
# Optimizers import torch._dynamo on first use, which takes as long as torch itself.
_PRELOADED_FOR_TRAINING = [
    "trainer.training.worker",
    "trainer.strategies.ddp",
    "torch._dynamo",
    "trainer.models.llama",
    "trainer.models.attention.flash",
    "trainer.data.formats.text",
    "rich.progress",
    "launch.workloads.training_rank",
]
_PRELOADED_BY_NAME = {
    "fsdp": "trainer.strategies.fsdp",
    "auto": "trainer.strategies.fsdp",
    "torchvision": "trainer.data.formats.torchvision",
    "images": "trainer.data.formats.images",
    "webdataset": "trainer.data.formats.webdataset",
    "s3": "s3fs",
    "compile": "launch.supervisor.preload_compiler",
}


def needs(config: Config) -> list[str]:
    """Names the config's strategy, model, data, compiler, device and storage, for `start`."""
    names = [getattr(part, "name", "") for part in (config.strategy, config.model, config.data)]
    names += ["compile"] if config.train.compile else []
    names += ["cpu" if config.train.device == "cpu" else "gpu"]
    return [*names, (config.checkpoint.dir or "").partition("://")[0]]


def start(*names: str) -> None:
    """Starts the fork server, and has it preload the modules for `names`.

    Without names it preloads no training code. It returns at once, while the server still imports.
    """
    # Counts GPUs without initialising CUDA, which no fork survives.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    wanted = [_PRELOADED_BY_NAME[name] for name in names if name in _PRELOADED_BY_NAME]
    multiprocessing.set_forkserver_preload(
        [
            "launch.supervisor.preload_first",
            "launch.supervisor.rank_main",
            *(_PRELOADED_FOR_TRAINING if names else ["launch.workloads.command"]),
            *wanted,
            "launch.supervisor.preload_libraries",
            "launch.supervisor.preload_last",
        ]
    )
    before = os.environ.get("PYTHONSAFEPATH")
    # Otherwise the server imports the user's own trainer.py from the working folder.
    os.environ["PYTHONSAFEPATH"] = "1"
    os.environ[NAMES_VARIABLE] = " ".join(names)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        for helper in (multiprocessing.resource_tracker, multiprocessing.forkserver):
            # A scheduler signals every process of a job. The helpers inherit this mask and keep it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            helper.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        del os.environ[NAMES_VARIABLE]
        if before is None:
            del os.environ["PYTHONSAFEPATH"]
        else:
            os.environ["PYTHONSAFEPATH"] = before


def fork(function: Callable[..., None] | None, *arguments: Any) -> BaseProcess:
    """Starts a process that runs `function`. It waits until the server has done its imports."""
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    process.start()
    return process


def end_with_supervisor() -> None:
    """Makes this fork die when the supervisor does.

    The fork dies with the fork server. The fork server ends with the supervisor, but only if no
    fork holds its "alive" pipe open.
    """
    die_with_parent()
    server: Any = multiprocessing.forkserver._forkserver
    os.close(server._forkserver_alive_fd)
    server._forkserver_alive_fd = None


@dataclass(frozen=True)
class Lazy:
    """A function, named as `module:function`, that only the fork which is sent it imports.

    That keeps torch, with its seconds of imports and its memory, out of the supervisor.
    """

    name: str

    def __call__(self, *arguments: Any) -> Any:
        """Imports the function and calls it."""
        return pkgutil.resolve_name(self.name)(*arguments)


class InheritedFd(int):
    """A file descriptor that arrives open in the rank."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_descriptor, (multiprocessing.reduction.DupFd(int(self)),)


def _receive_descriptor(duplicate: Any) -> int:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return descriptor
