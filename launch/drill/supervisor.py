"""This node's supervisor as a child of the drill. Only it and its descendants get signals."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import remember_secrets, scrub
from trainer.config.tree import to_tree
from trainer.utils.errors import FatalError, InputError
from trainer.utils.signals import StopFlag, die_with_parent

# Supervises a run with that config, and returns the exit code.
Supervise = Callable[[PlacementConfig, StopFlag], int]
# A supervisor that saw these would requeue or cancel the drill's job when its run ends.
_JOB_VARIABLES = ("PITSTOP_JOB", "PITSTOP_EXIT_FILE")
_EXIT_SECONDS = 5.0
_KILL_SECONDS = 60.0


class Supervisor:
    """A process that supervises one run after the other, so that they share their imports."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self._is_busy = False
        self._pipe, child_end = multiprocessing.Pipe()
        environment = {k: v for k, v in os.environ.items() if k not in _JOB_VARIABLES}
        program = (
            f"import sys; sys.path[:] = {sys.path!a}\n"
            f"from {__name__} import serve; serve({child_end.fileno()})"
        )
        with log.open("ab") as output, child_end:
            # If the drill dies while this group is frozen, the kernel wakes it, and it ends.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"WANDB_MODE": "disabled"},
                pass_fds=[child_end.fileno()],
                process_group=0,
            )

    def start(self, supervise: Supervise, config: PlacementConfig) -> None:
        """Starts a run. Its config may hold secrets, so it goes through no file or argument."""
        self._pipe.send((supervise, config))
        self._is_busy = True

    def is_busy(self) -> bool:
        """Whether the run is still going on. It raises the error with which the run has ended."""
        if self._is_busy and self._pipe.poll():
            self._is_busy = False
            try:
                code, message = self._pipe.recv()
            except (EOFError, OSError):
                code, message = 1, "the supervisor has died"
            if code:
                kind = InputError if code == InputError.exit_code else FatalError
                raise kind(f"{message}; see {self.log}")
        return self._is_busy

    def processes(self) -> dict[int, psutil.Process]:
        """The supervisor and its descendants, by their ids.

        Those with a session of their own are left out. They end when their rank does, and one of
        them first has to put back the power limit of its GPU.
        """
        found = {}
        if self._process.returncode is None:
            root = psutil.Process(self._process.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(ProcessLookupError):
                    if os.getsid(process.pid) == os.getsid(0):
                        found[process.pid] = process
        return found

    def signal_all(self, number: signal.Signals) -> list[psutil.Process]:
        """Sends a signal to all of `processes`, and returns them."""
        processes = list(self.processes().values())
        if processes:  # At once, so that none of them sees another fail.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def close(self) -> None:
        """Ends all of `processes`, and returns when they have given up their memory and GPUs."""
        self._pipe.close()
        if not self._is_busy:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._is_busy = False
        killed = self.signal_all(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_SECONDS
        while any(map(_is_alive, killed)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._process.poll()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def serve(descriptor: int) -> None:
    """In the child: supervises each run that it is sent, and answers with how that has ended."""
    die_with_parent()
    pipe = Connection(descriptor)
    stop = StopFlag()
    with stop.raised_by_signals(impatient=False), contextlib.suppress(EOFError):
        while True:
            supervise, config = pipe.recv()
            remember_secrets(to_tree(config))
            try:
                pipe.send((supervise(config, stop), "the run was interrupted"))
            except (FatalError, OSError) as error:
                pipe.send((getattr(error, "exit_code", 1), scrub(str(error))))
