"""A process that has done a script's heavy imports, and forks to run it as Python would have.

The fork server cannot serve: it has our path and environment, and its forks skip Python's shutdown.
"""

import contextlib
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import pkgutil
import runpy
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from types import ModuleType
from typing import Any

from launch.workloads.script import LIBRARIES, MAIN, Imports, Script
from trainer.run import user_code
from trainer.run.user_code import Sources
from trainer.utils.errors import InputError
from trainer.utils.signals import STOP_SIGNALS, die_with_parent

# Optimizers import it on first use, which takes as long as torch itself.
_WITH_TORCH = "torch._dynamo"


def main(descriptor: int) -> None:
    """Serves requests until the supervisor ends. In a fork, it returns when the script does."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # A scheduler signals every process.
    gc.disable()
    with socket.socket(fileno=descriptor) as requests:
        with Connection(recvfds(requests, 1)[0]) as pipe:
            script, sources = pipe.recv()
        imports = Imports(script, sources)
        _preload(imports.steps)
        if not (request := _serve(requests, imports)):
            os._exit(0)
    _become(script, *request)
    _run(script, request[0], request[-1])


def _preload(steps: list[tuple[str, Any]]) -> None:
    while steps and isinstance(steps[0][1], str):
        os.environ.update([steps.pop(0)])
    if any(name.partition(".")[0] not in ("numpy", "scipy", "pandas") for name, _ in steps):
        from launch.supervisor.preload_libraries import import_for_forks

        import_for_forks(functools.partial(_take_steps, [*steps, (_WITH_TORCH, [])]))
    else:
        _take_steps(steps)
    gc.freeze()


def _take_steps(steps: list[tuple[str, Any]]) -> None:
    for name, value in steps:
        if isinstance(value, str):
            os.environ[name] = value
        else:
            with contextlib.suppress(Exception):  # The script's own import will raise it again.
                __import__(name, fromlist=value)


def _serve(requests: socket.socket, imports: Imports) -> tuple[Any, ...] | None:
    """Returns, in a new fork, the request to run the script; and None when no more can come."""
    while True:
        try:
            pipe = Connection(recvfds(requests, 1)[0])
        except EOFError:
            return None
        with pipe, contextlib.suppress(EOFError, OSError):
            kind, *request = pipe.recv()
            if kind == "learn":
                _learn(request[0], imports)
            elif _fork(pipe):
                return Connection(os.dup(pipe.fileno())), *request
            os.waitpid(-1, os.WNOHANG)


def _learn(modules: list[str], imports: Imports) -> None:
    """Imports what a script has imported up to its first step, for the next one."""
    roots = LIBRARIES - imports.sources.keys() - {"trainer"}
    if not imports.is_complete:
        roots &= sys.modules.keys()
    if new := [name for name in modules if name not in sys.modules and name.split(".")[0] in roots]:
        _preload([(name, []) for name in new])


def _fork(pipe: Connection) -> bool:
    """True in a grandchild. Its parent waits for it, and sends its exit code."""
    sys.stdout.flush()
    if os.fork():
        return False
    if not (pid := os.fork()):
        return True
    with contextlib.suppress(OSError):
        pipe.send(("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    os._exit(0)


def _become(
    script: Script, pipe: Connection, group: int, environment: dict[str, str], sources: Sources
) -> None:
    """Makes this fork what `script.command` would have started."""
    own = os.getpid()
    os.setpgid(0, group)
    pipe.send(("pid", own))
    # Libraries set variables as they are imported, and those stay.
    os.environ.update(environment)
    sys.path.insert(0, script.folder)
    sys.argv = ["-m" if script.is_module else script.target, *script.arguments]
    sys.orig_argv = script.command
    _forget_hidden_modules(script.folder)
    _renew_libraries()

    def on_new(name: str, source: user_code.SourceFile) -> None:
        if os.getpid() == own:
            with contextlib.suppress(OSError):
                pipe.send(("source", (name, source)))

    user_code.pin(sources, on_new)
    sys.excepthook = traceback.print_exception  # The built-in one shows lines from the disk.
    gc.enable()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _forget_hidden_modules(folder: str) -> None:
    """Lets the script have its own modules, where they have the names of imported ones."""
    for name in {found.name for found in pkgutil.iter_modules([folder])} & sys.modules.keys():
        spec = importlib.machinery.PathFinder.find_spec(name, [folder])
        loaded = getattr(sys.modules[name].__spec__, "origin", None)
        if spec and name != MAIN and loaded not in (spec.origin, "built-in", "frozen"):
            for module in [one for one in sys.modules if one.partition(".")[0] == name]:
                del sys.modules[module]


def _renew_libraries() -> None:
    """Does again what libraries do on import, and is each process's own."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch.random"):
        torch.default_generator.seed()
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = int(os.environ["RANK"])


def _run(script: Script, pipe: Connection, sources: Sources) -> None:
    try:
        if script.is_module:
            runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]
        else:
            _run_file(sources[MAIN])
    except Exception as error:
        if hider := _hiding_attach(error):
            message = f"{hider} hides Pitstop's module trainer, which has attach; rename it"
            pipe.send(("refusal", message))
            sys.exit(InputError.exit_code)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.last_value = error
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _run_file(source: user_code.SourceFile) -> None:
    lines = importlib.util.decode_source(source.content).splitlines(keepends=True)
    linecache.cache[source.path] = (len(source.content), None, lines, source.path)
    main: ModuleType = sys.modules[MAIN]
    loader = importlib.machinery.SourceFileLoader(MAIN, source.path)
    vars(main).update(__file__=source.path, __cached__=None, __loader__=loader)
    exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(main))


def _hiding_attach(error: Exception) -> str | None:
    """The user's module `trainer`, if the script has failed to find `attach` in it."""
    module = sys.modules.get("trainer")
    is_missing = isinstance(error, ImportError | AttributeError) and "'attach'" in str(error)
    if is_missing and "'trainer'" in str(error) and module and "_MODULE_OF" not in vars(module):
        return module.__file__ or "the folder trainer"
    return None
