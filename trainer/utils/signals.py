"""The signals that mean: save at the next step boundary, and end."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
# Makes a rank write the stacks of its threads.
STACKS_SIGNAL = signal.SIGUSR2
_PR_SET_PDEATHSIG = 1


class StopFlag:
    """A flag that says that a stop has been requested."""

    def __init__(self) -> None:
        self.raised = False
        # Whether it was Ctrl-C, or a notebook's interrupt.
        self.by_interrupt = False

    @contextlib.contextmanager
    def raised_by_signals(self, impatient: bool) -> Iterator[None]:
        """Does what `handle_signals` does, for the length of a `with` block."""
        old_handlers = self.handle_signals(impatient)
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    def handle_signals(self, impatient: bool) -> dict[signal.Signals, Any]:
        """Makes the stop signals set the flag, and returns their old handlers.

        If `impatient`, a second Ctrl-C raises `KeyboardInterrupt` at once. That is not for a
        process under a launcher, because launchers repeat signals by themselves.
        """

        def handle(number: int, _: object) -> None:
            if self.raised and impatient and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.by_interrupt = self.by_interrupt or number == signal.SIGINT
            self.raised = True

        in_main_thread = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [
            n for n in STOP_SIGNALS if in_main_thread and not (n == signal.SIGHUP and under_nohup)
        ]
        return {number: signal.signal(number, handle) for number in numbers}


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent dies, even if it is frozen. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def heed_only_the_parent(_: int) -> None:
    """The `worker_init_fn` of our loaders: a worker ends with its parent, or at its signal."""
    die_with_parent()
    ignore_all_but_the_parent()


def ignore_all_but_the_parent() -> None:
    """Makes a fork, such as a loader's worker, ignore stop signals, except those from its parent.

    A scheduler signals every process, and the rank still needs its workers to finish its step.
    """
    if sys.platform != "linux":
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
