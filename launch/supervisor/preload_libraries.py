"""Imports transformers and DeepSpeed in the fork server. Each would add seconds to a restart.

With a GPU visible, an import may start CUDA, which no fork could then use. Whether it does depends
on what else is installed, so a fork tries it first.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils._triton

from launch.supervisor.fork_server import NAMES_VARIABLE
from trainer.utils.signals import die_with_parent

_MODULES = {
    "hf": [
        "transformers.models.auto.tokenization_auto",
        "transformers.models.auto.modeling_auto",
        "transformers.models.llama.modeling_llama",
        "peft",
        "torchvision.transforms.v2",
    ],
    # The engine imports the second as it starts, and with it all of torch's compiler.
    "deepspeed": [
        "trainer.strategies.deepspeed.strategy",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ],
}
# torchao calls these as it is imported, and transformers imports it if it is installed.
_GPU_QUERIES = ((torch.utils._triton, "has_triton"), (torch.cuda, "get_device_capability"))
_TRIAL_SECONDS = 120

# The results of those calls, by the function's name and its arguments.
_Answers = dict[str, Any]
_answers: _Answers = {}


def _preload(names: set[str]) -> None:
    if not (libraries := [modules for name, modules in _MODULES.items() if name in names]):
        return
    has_gpu = bool(torch.cuda.device_count())
    # DeepSpeed is imported for one kind of device, which the runs have to agree on.
    if has_gpu and names & {"cpu", "gpu"} != {"gpu"}:
        return
    if "deepspeed" in names:
        os.environ["DS_ACCELERATOR"] = "cuda" if has_gpu else "cpu"
    for modules in libraries:
        import_for_forks(functools.partial(_import, modules))


def import_for_forks(load: Callable[[], None]) -> None:
    """Calls `load`, unless no fork could start CUDA afterwards. Each then imports for itself."""
    if not torch.cuda.device_count():
        load()
        return
    with contextlib.suppress(ChildProcessError):
        _answers.update(_in_a_fork(functools.partial(_try_import, load, _answers)))
        with _answering(_answers):
            load()


def _import(modules: list[str]) -> None:
    with contextlib.suppress(ImportError):  # The rank says what to install.
        for module in modules:
            importlib.import_module(module)


def _try_import(load: Callable[[], None], answers: _Answers) -> _Answers:
    """Calls `load`, and raises unless a fork can still start CUDA."""
    with _answering(answers):
        load()
    _in_a_fork(torch.cuda.init)
    return answers


@contextlib.contextmanager
def _answering(answers: _Answers) -> Iterator[None]:
    """Takes the results of `_GPU_QUERIES` from `answers`, and has a fork find any that it lacks."""
    asker = os.getpid()

    def stand_in(query: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(query)
        def answer(*arguments: Any, **options: Any) -> Any:
            call = functools.partial(query, *arguments, **options)
            if os.getpid() != asker:  # A module that has imported it by name keeps it.
                return call()
            key = repr((query.__name__, arguments, options))
            if key not in answers:
                answers[key] = _in_a_fork(call)
            return answers[key]

        return answer

    with contextlib.ExitStack() as stack:
        for module, name in _GPU_QUERIES:
            stack.enter_context(mock.patch.object(module, name, stand_in(getattr(module, name))))
        yield


def _in_a_fork(function: Callable[[], Any]) -> Any:
    """Calls `function` in a silent fork, and raises `ChildProcessError` if that fails or hangs."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            die_with_parent()
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            sender.send(function())
        finally:
            os._exit(0)
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        if not receiver.poll(_TRIAL_SECONDS):
            os.kill(pid, signal.SIGKILL)  # In a stuck driver it may not end, so nothing waits.
            raise ChildProcessError
        os.waitpid(pid, 0)
        return receiver.recv()
    raise ChildProcessError


_preload(set(os.environ.pop(NAMES_VARIABLE, "").split()))
