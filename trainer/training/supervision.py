"""What passes between a rank and the launcher that supervises it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from trainer.checkpoint.snapshots.memory import NodeMemory
from trainer.data import waiting
from trainer.distributed import flight_recorder
from trainer.health.heartbeat import TICK, Heartbeat
from trainer.run.lease import Fence
from trainer.utils.errors import SaveError, Unavailable
from trainer.utils.output import is_blocked
from trainer.utils.signals import StopFlag


@dataclass
class Supervision:
    """A rank's link to its supervisor: lease, heartbeat, stop flag and files that outlive it.

    Without a supervisor, a rank makes one of its own that has no `memory` or `scratch`.
    """

    fence: Fence
    heartbeat: Heartbeat
    stop: StopFlag = field(default_factory=StopFlag)
    memory: NodeMemory = field(default_factory=NodeMemory)
    # A private file on this node that outlives the ranks.
    scratch: int | None = None
    # The file for the stacks of a hung rank, and the one for its flight record once it is halted.
    stacks: int | None = None
    flight_record: Path | None = None
    # The run's recent failures, and the training time in which they came.
    failures: int = 0
    seconds: float = 0.0
    # Whether this launch has taken a step, which shows that its config and files are sound.
    proven: bool = False
    # When the launch began, as Unix time.
    launched_at: float = field(default_factory=time.time)
    # When it began on this node, by `time.monotonic`, if a supervisor has seen that.
    began: float | None = None
    # Whether this node has trained in this launch. Otherwise it gets a check before it does.
    has_trained: bool = False
    # How many GPUs it has trained on.
    gpus: int = 0
    # The event fields of each finding of that check.
    findings: list[dict[str, Any]] = field(default_factory=list)
    # The fields of the `MemoryUse` with which the run has last run out of memory.
    out_of_memory: dict[str, Any] = field(default_factory=dict)
    # Sends the supervisor a message of some kind.
    tell: Callable[[str, Any], None] = lambda kind, value: None
    # Set by the rank. After a failure it keeps the state as a snapshot, if the state is known to
    # be complete. Training cannot go on after a call.
    rescue: Callable[[], None] = lambda: None

    @property
    def launch_seconds(self) -> float:
        """How long ago the launch began on this node."""
        if self.began is None:
            return max(0, time.time() - self.launched_at)
        return time.monotonic() - self.began


@contextlib.contextmanager
def as_an_outage(supervision: Supervision | None) -> Iterator[None]:
    """A node that has trained waits for the run's files. A new one finds them to be bad input."""
    try:
        yield
    except Unavailable as error:
        if supervision and supervision.has_trained:
            raise SaveError(str(error)) from None
        raise


class SupervisorConnection:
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
                if self.pipe.poll(TICK):
                    order, argument = self.pipe.recv()
            except (EOFError, OSError):
                exit_at_once()
            self.send("reading", vars(self.supervision.heartbeat.read()))
            if order == "stop":
                self.supervision.stop.raised = True
                waiting.ask_to_stop()  # The next round saves without the data.
            elif order == "servers":
                self.supervision.memory.servers = argument
            elif order == "halt":
                self.halt(argument)

    def halt(self, flight_record: Path | None = None) -> NoReturn:
        """Rescues the training state if it can, writes the flight record if asked, and exits."""
        self._halting.acquire()
        self.send("halting", self.supervision.heartbeat.step)
        self.supervision.flight_record = flight_record
        try:
            self.supervision.rescue()
            if flight_record:
                flight_recorder.dump_flight_record(flight_record)
        finally:
            exit_at_once()


def exit_at_once() -> NoReturn:
    """Exits at once. The interpreter's shutdown takes a second, and may wait for a dead peer."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if not is_blocked(stream):
                stream.flush()
    os._exit(0)
