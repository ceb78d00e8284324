"""The ranks of this node during one round, as the supervisor sees them."""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from launch.supervisor import fork_server, orphans
from launch.supervisor.assignment import NodeAssignment
from launch.supervisor.fork_server import InheritedFd, Lazy
from launch.supervisor.gpu_watch import GpuWatch
from launch.supervisor.rendezvous.address import LOOPBACK, listen
from trainer.health import failures
from trainer.health.failures import Failure
from trainer.health.rank_status import RankStatus
from trainer.run.directory import flight_record_beside
from trainer.run.user_code import Sources
from trainer.utils.clock import AwakeClock
from trainer.utils.signals import STACKS_SIGNAL

_RANK_MAIN = Lazy("launch.supervisor.rank_main:main")
_SERVE_STORE = Lazy("launch.supervisor.store:serve")
# How long a rank has to answer an order.
_REPLY_SECONDS = 1.0
# How long it then has to rescue its replica and exit.
_RESCUE_SECONDS = 60.0
# A stopped process (SIGSTOP) counts as frozen after at most this long.
_STOPPED_SECONDS = 5.0


@dataclass
class Job:
    """The function that each rank runs, with its arguments and settings."""

    function: Callable[..., Any]
    arguments: tuple
    # The fields of a `Supervision`, which then is the function's last argument.
    supervision: dict[str, Any] | None = None
    hang_timeout: float | None = None
    # Multiplies the hang timeout.
    patience: float = 1.0
    # How long this node's earlier ranks took to start, and for their longest passes.
    durations: dict[str, float] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # The user's Python files to import, in place of what the disk holds by now.
    sources: Sources | None = None


@dataclass
class _Rank:
    """One rank's process, and what the supervisor last heard from it."""

    number: int
    process: BaseProcess
    pipe: Connection
    stacks: int
    heard_at: float
    reading: dict[str, Any] = field(default_factory=lambda: vars(RankStatus()))
    # The last of "halting", "failed" and "done" that it sent, or "killed" by the supervisor.
    state: str = ""
    value: Any = None
    ended: bool = False


class Ranks:
    """Monitors and controls this node's rank processes during one round."""

    def __init__(self, ranks: list[_Rank], store: BaseProcess | None, clock: AwakeClock) -> None:
        self._ranks = ranks
        self._store = store
        self._clock = clock
        self._oom_kills = failures.oom_kills()
        self.failures: list[Failure] = []
        # The user's files that the ranks have imported besides those that they were given.
        self.sources: Sources = {}
        # Why the save at the ranks' end has failed, and which steps it would have held.
        self.unsaved: tuple[str, str] | None = None
        self.gpus = GpuWatch()
        # Whether a user's script has called `attach`, and the numbers of ranks that suit its loop.
        self.attached = False
        self.sizes: list[int] = []
        self._memory_use: dict[str, Any] = {}

    @property
    def done(self) -> bool:
        """Whether the job's function has returned in every rank."""
        return all(worker.state == "done" for worker in self._ranks)

    @property
    def values(self) -> list[Any]:
        """What the job's function returned in each rank."""
        return [worker.value for worker in self._ranks]

    @property
    def step(self) -> int:
        """The highest step that any rank has reported."""
        return max(worker.reading["step"] for worker in self._ranks)

    @property
    def durations(self) -> list[tuple[str, float]]:
        """The entries of all ranks' `RankStatus.durations`."""
        return [entry for worker in self._ranks for entry in worker.reading["durations"].items()]

    def poll(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for messages or exits, and records any failures."""
        live = [worker for worker in self._ranks if not worker.ended]
        wait(
            [*(worker.pipe for worker in live), *(worker.process.sentinel for worker in live)],
            timeout,
        )
        for worker in live:
            code = worker.process.exitcode  # Read first, so its last messages are in the pipe.
            with contextlib.suppress(EOFError, OSError):
                while worker.pipe.poll():
                    self._handle_message(worker, *worker.pipe.recv())
            worker.ended = code is not None
            if code is not None and (not worker.state or (code and worker.state == "halting")):
                ran_out = failures.oom_kills() > self._oom_kills
                failure = failures.from_exit(worker.number, self.step, code, ran_out)
                failure.between_steps = bool(worker.reading["callback"])
                self._record(failure)
        # The ranks would go on calling a store that has died until their start counts as hung.
        if self._store and self._store.exitcode is not None and not self.done:
            self._store = None
            self._record(Failure(0, "crash", "its store's process has ended", self.step))

    def _handle_message(self, worker: _Rank, kind: str, value: Any) -> None:
        worker.heard_at = self._clock()
        if kind == "reading":
            worker.reading = value
        elif kind == "memory_use":
            self._memory_use = value
        elif kind == "gpu":
            self.gpus.add(value)
        elif kind == "unsaved":
            self.unsaved = value
        elif kind == "attached":
            self.attached = True
        elif kind == "sizes":
            self.sizes = value
        elif kind == "source":
            self.sources.setdefault(*value)
        elif kind == "halting":
            worker.state = worker.state or kind
            worker.reading = worker.reading | {"step": value}
        else:
            worker.state = kind
            worker.value = value
            if kind == "failed":
                self._record(value)

    def _record(self, failure: Failure) -> None:
        if failure.cause == "oom":
            failure.memory_use = self._memory_use
        self.failures.append(failure)

    def readings(self) -> list[dict[str, Any]]:
        """Returns the latest heartbeat reading of each unfinished rank, for the watchdog."""
        now = self._clock()
        readings = []
        for worker in self._ranks:
            silence = now - worker.heard_at
            reading = worker.reading
            if worker.state != "done":
                frozen = silence > min(_STOPPED_SECONDS, reading["allowed"]) and _is_stopped(worker)
                known = {
                    "rank": worker.number,
                    "silent": silence > 2 * _REPLY_SECONDS,
                    "frozen": frozen,
                }
                readings.append(reading | known | {"idle": reading["idle"] + silence})
        return readings

    def send_order(self, order: str, argument: Any = None) -> None:
        """Sends an order, such as `stop`, to every rank."""
        for worker in self._ranks:
            _send(worker, order, argument)

    def end(self, stacks: Callable[[int], Path] | None = None) -> None:
        """Halts all ranks, and kills those that do not exit in time.

        After a hang, `stacks` maps a rank to the file for its stack dump.
        """
        files = {worker.number: stacks(worker.number) for worker in self._ranks} if stacks else {}
        if files:
            self._dump_stacks(files)
        start = self._clock()
        for worker in self._ranks:
            if worker.state != "done":
                _send(worker, "halt", flight_record_beside(files[worker.number]) if files else None)
        while live := [worker for worker in self._ranks if not worker.ended]:
            waited = self._clock() - start
            # Such a rank is stuck in the kernel. If it holds a GPU, the next round reports that.
            if waited > 2 * _RESCUE_SECONDS:
                return
            for worker in live:
                if waited > (_RESCUE_SECONDS if worker.state else _REPLY_SECONDS) or _is_stopped(
                    worker
                ):
                    worker.state = "done" if worker.state == "done" else "killed"
                    worker.process.kill()
            self.poll(0.05)

    def _dump_stacks(self, files: dict[int, Path]) -> None:
        """Writes each live rank's stacks to its file. A stopped rank is woken, and then killed."""
        live = [worker for worker in self._ranks if not worker.ended and worker.process.pid]
        thawed = [worker for worker in live if _is_stopped(worker)]
        for worker in live:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.process.pid or 0, STACKS_SIGNAL)
                os.kill(worker.process.pid or 0, signal.SIGCONT)
        deadline = self._clock() + _REPLY_SECONDS
        while self._clock() < deadline and not all(
            os.fstat(worker.stacks).st_size for worker in live
        ):
            self.poll(0.01)
        wait([], 0.05)  # A dump is written line by line.
        for worker in thawed:
            worker.state = "killed"
            worker.process.kill()
        for worker in live:
            with contextlib.suppress(OSError):
                files[worker.number].write_bytes(os.pread(worker.stacks, 1 << 20, 0))


def run_round(assignment: NodeAssignment, job: Job, watch: Callable[[Ranks], None]) -> Ranks:
    """Starts the ranks, lets `watch` look after them, and ends those that are left."""
    job.environment = dict(os.environ) | job.environment
    with contextlib.ExitStack() as stack:
        fork_marker = InheritedFd(stack.enter_context(orphans.kill_forks_on_exit()))

        def fork(function: Lazy, *arguments: Any) -> BaseProcess:
            process = fork_server.fork(function, *arguments)
            stack.callback(process.join, _REPLY_SECONDS)
            stack.callback(process.kill)
            return process

        clock = AwakeClock()
        workers = []
        for local_rank in range(assignment.ranks):
            pipe, rank_end = map(stack.enter_context, multiprocessing.Pipe())
            stacks = InheritedFd(stack.enter_context(tempfile.TemporaryFile()).fileno())
            variables = assignment.variables(local_rank)
            process = fork(_RANK_MAIN, job, variables, rank_end, stacks, fork_marker)
            workers.append(_Rank(int(variables["RANK"]), process, pipe, stacks, heard_at=clock()))
        store = None
        if assignment.listener:  # The ranks' calls wait in its backlog meanwhile.
            with assignment.listener as listener:
                store = fork(_SERVE_STORE, assignment.address, assignment.port, listener)
        ranks = Ranks(workers, store, clock)
        stack.callback(ranks.gpus.close)
        watch(ranks)
        ranks.end()
    return ranks


def run_ranks(ranks: int, function: Callable[..., Any], *arguments: Any) -> list[Any] | Failure:
    """Runs a function in `ranks` local ranks, and returns their values or the first failure."""

    def watch(running: Ranks) -> None:
        while not running.done and not running.failures:
            running.poll(1)

    listener = listen(LOOPBACK)
    assignment = NodeAssignment(ranks, 0, 1, LOOPBACK, listener.getsockname()[1], listener)
    ended = run_round(assignment, Job(function, arguments), watch)
    for failure in ended.failures:
        failure.host = socket.gethostname()
    return failures.first(ended.failures) if ended.failures else ended.values


def _send(worker: _Rank, order: str, argument: Any = None) -> None:
    with contextlib.suppress(OSError):
        worker.pipe.send((order, argument))


def _is_stopped(worker: _Rank) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(worker.process.pid).status() == psutil.STATUS_STOPPED
    return False
