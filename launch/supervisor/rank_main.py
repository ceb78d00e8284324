"""The entry point of a forked rank, which reports to its supervisor and obeys its orders."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from launch.supervisor import store
from launch.supervisor.fork_server import end_with_supervisor
from launch.supervisor.ranks import STACKS_SIGNAL, Job
from trainer.distributed import flight_recorder
from trainer.distributed.world import destroy_world
from trainer.health import failures, heartbeat
from trainer.run import user_code
from trainer.training.supervision import Supervision
from trainer.utils import signals
from trainer.utils.channel import SECRET_VARIABLE
from trainer.utils.output import is_blocked
from trainer.utils.textfile import print_in_utf8


def main(
    job: Job, variables: dict[str, str], pipe: Connection, stacks: int, fork_marker: int
) -> NoReturn:
    """Runs the job in this rank, sends the outcome to the supervisor, and exits.

    `fork_marker` stays open, so that the supervisor can find the processes that this rank forks.
    """
    end_with_supervisor()
    print_in_utf8()
    os.environ.update(variables | store.VARIABLES)
    rank = int(variables["RANK"])
    os.environ.pop("PYTHONSAFEPATH", None)  # It was meant for the fork server alone.
    if not os.environ.get(SECRET_VARIABLE):  # An empty one counts as unset.
        os.environ.pop(SECRET_VARIABLE, None)
    for key, value in job.environment.items():
        os.environ.setdefault(key, value)
    faulthandler.register(STACKS_SIGNAL, stacks)
    fields: dict[str, Any] = job.supervision or {"fence": None}
    supervision = Supervision(
        heartbeat=heartbeat.Heartbeat(job.hang_timeout, job.patience, job.durations), **fields
    )
    arguments = (*job.arguments, supervision) if job.supervision else job.arguments
    connection = _SupervisorConnection(pipe, supervision)
    supervision.tell = connection.send
    if job.sources is not None:
        user_code.pin(job.sources, lambda *source: connection.send("source", source))
    with supervision.stop.raised_by_signals(impatient=False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        threading.Thread(target=connection.serve, daemon=True).start()
        try:
            value = job.function(*arguments)
        except BaseException as error:
            connection.send(
                "failed", failures.from_exception(rank, supervision.heartbeat.step, error)
            )
            connection.halt()
        connection.send("done", value)
        destroy_world()
        _exit()


class _SupervisorConnection:
    """A rank's end of the pipe to its supervisor."""

    def __init__(self, pipe: Connection, supervision: Supervision) -> None:
        self.pipe = pipe
        self.supervision = supervision
        self._sending = threading.Lock()
        self._halting = threading.Lock()
        self._pid = os.getpid()

    def send(self, kind: str, value: Any = None) -> None:
        """Sends a message to the supervisor, and ignores a closed pipe."""
        if os.getpid() != self._pid:  # A loader's fork would garble this rank's messages.
            return
        with self._sending, contextlib.suppress(OSError):
            self.pipe.send((kind, value))

    def serve(self) -> None:
        """Sends a heartbeat reading each tick, and carries out the supervisor's orders."""
        while True:
            order = ""
            argument: Any = None
            try:
                if self.pipe.poll(heartbeat.TICK):
                    order, argument = self.pipe.recv()
            except (EOFError, OSError):
                _exit()
            self.send("reading", vars(self.supervision.heartbeat.read()))
            if order == "stop":
                self.supervision.stop.raised = True
            elif order == "servers":
                self.supervision.memory.servers = argument
            elif order == "halt":
                self.halt(argument)

    def halt(self, flight_record: Path | None = None) -> NoReturn:
        """Rescues the training state if it can, writes the flight record if asked, and exits."""
        self._halting.acquire()
        self.send("halting", self.supervision.heartbeat.step)
        try:
            self.supervision.rescue()
            if flight_record:
                flight_recorder.dump_flight_record(flight_record)
        finally:
            _exit()


def _exit() -> NoReturn:
    """Exits at once. The interpreter's shutdown takes a second, and may wait for a dead peer."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if not is_blocked(stream):
                stream.flush()
    os._exit(0)
