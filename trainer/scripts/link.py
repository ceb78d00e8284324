"""A script's connection to the rank of `pitstop exec` that has started it."""

import faulthandler
import os
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from types import TracebackType
from typing import Any

from trainer.config.schema import CommandConfig
from trainer.config.secrets import remember_secrets
from trainer.config.tree import to_tree
from trainer.health import failures
from trainer.health.heartbeat import ScriptHeartbeat
from trainer.run.directory import Attempt, RunDir
from trainer.training.recovery.salvage import want_save
from trainer.training.supervision import Supervision, SupervisorConnection
from trainer.utils import signals
from trainer.utils.errors import FatalError, InputError

# Names the abstract Unix socket on which that rank listens.
VARIABLE = "PITSTOP_LINK"


@dataclass
class Terms:
    """What the rank tells a script that attaches. The descriptors of its files follow."""

    config: CommandConfig
    attempt: Attempt
    secret: str
    # The fields of a `Supervision`, and the arguments of its heartbeat.
    supervision: dict[str, Any]
    heartbeat: tuple[float | None, float, dict[str, float]]


class Link:
    """Reports this process's heartbeat and failure, and takes orders and signals."""

    def __init__(self, name: str) -> None:
        pipe, terms, (stacks, scratch, *slots) = _connect(name)
        self.config = terms.config
        self.attempt = terms.attempt
        self.secret = terms.secret
        self.has_failed = False
        remember_secrets(to_tree(self.config))
        self.heartbeat = ScriptHeartbeat(*terms.heartbeat)
        self.supervision = Supervision(
            heartbeat=self.heartbeat, scratch=scratch, **terms.supervision
        )
        self.supervision.memory.descriptors = slots
        connection = SupervisorConnection(pipe, self.supervision)
        self.supervision.tell = connection.send
        faulthandler.register(signals.STACKS_SIGNAL, stacks)
        self.take_signals()
        os.register_at_fork(after_in_child=signals.ignore_all_but_the_parent)
        threading.Thread(target=connection.serve, daemon=True).start()
        self._excepthook = sys.excepthook
        sys.excepthook = self._report

    @property
    def has_state(self) -> bool:
        """Whether the run has trained before, and so may have a snapshot or a checkpoint."""
        return self.supervision.proven or bool(RunDir(self.config.run.dir or "").last_saved())

    def take_signals(self) -> None:
        """Makes the stop signals mean a save at the next step, whoever has handled them so far."""
        self.supervision.stop.handle_signals(impatient=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)

    def _report(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self.has_failed = True
        failure = failures.from_exception(int(os.environ["RANK"]), self.heartbeat.step, error)
        if not (failure.secondary or isinstance(error, FatalError)):
            want_save(self.supervision)  # The same step may fail again.
            self._excepthook(kind, error, traceback)
        failure.traceback = failure.traceback and "\n"  # It has been printed.
        self.supervision.tell("failed", failure)


def _connect(name: str) -> tuple[Connection, Terms, list[int]]:
    with socket.socket(socket.AF_UNIX) as channel:
        try:
            channel.connect(f"\0{name}")
        except OSError:
            raise InputError(
                "attach cannot reach pitstop exec; run both in the same container"
            ) from None
        pipe = Connection(os.dup(channel.fileno()))
        terms = pipe.recv()
        if isinstance(terms, InputError):
            raise terms
        descriptors = recvfds(channel, 2 + len(terms.supervision["memory"].descriptors))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return pipe, terms, descriptors
