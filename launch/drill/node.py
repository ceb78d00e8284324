"""One node's part in a drill. It follows the runs in their files, and signals its own processes."""

import contextlib
import functools
import io
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from launch.doctor.file_rendezvous import FileRendezvous
from launch.drill import records, settings
from launch.drill.records import FAULTS, DrillFolder, Fault
from launch.drill.supervisor import Supervisor
from launch.schedulers.stopping import ask_to_stop
from launch.supervisor.fork_server import Lazy
from launch.workloads import training
from trainer.config.schema import Config
from trainer.config.schema.placement import LaunchConfig, PlacementConfig
from trainer.distributed.rank_counts import node_counts
from trainer.run.directory import RunDir, new_name
from trainer.run.lease import looks_alive
from trainer.run.records import Row
from trainer.utils.errors import FatalError
from trainer.utils.output import print_notice
from trainer.utils.signals import StopFlag

T = TypeVar("T")
# The fewest steps before each fault and after the last: to a snapshot, and on until it is copied.
_STEPS_APART = 4
_PACED_RANK = Lazy("launch.drill.pacing:train")
# How often a node looks at the shared files, and how often while it times a recovery.
_POLL_SECONDS = 0.1
_TIMING_SECONDS = 0.02
# Beyond the timeouts of a lost node: how long halting the ranks may take.
_NOTICE_SECONDS = 300.0


def causes(launch: LaunchConfig) -> list[str]:
    """The faults of a drill on these nodes, in their order."""
    return [cause for cause in FAULTS if cause != "node_lost" or not launch.single_node]


def fewest_steps(launch: LaunchConfig) -> int:
    """The steps of the shortest run that has room for those faults."""
    return _STEPS_APART * (len(causes(launch)) + 1)


@dataclass(frozen=True)
class Party:
    """The nodes of one drill, as one of them sees it."""

    folder: DrillFolder
    node: str
    size: int
    is_leader: bool


def meet(config: PlacementConfig) -> Party:
    """Waits for the other nodes, and agrees with them on a new folder inside `run.dir`."""
    drills = RunDir(config.run.dir or "")
    launch = config.launch
    name = Path(new_name()).name
    if launch.single_node:
        return Party(DrillFolder(drills.path / name), socket.gethostname(), 1, True)
    print_notice(f"waiting for {launch.all_nodes} nodes in {drills.path}")
    cards = FileRendezvous(RunDir(drills.path / ".meeting"), {"folder": name})
    cards.join(launch.all_nodes, launch.join_timeout)
    if len(cards.members) < launch.nodes:
        raise FatalError(
            f"{len(cards.members)} of the {launch.nodes} nodes are here, after "
            f"launch.join_timeout={launch.join_timeout:g} s; a drill needs its command on exactly "
            "launch.nodes plus launch.spares nodes"
        )
    leader = cards.members[0]
    folder = DrillFolder(drills.path / cards.card(leader)["folder"])
    node = f"{socket.gethostname()}-{cards.node_id}"
    return Party(folder, node, len(cards.members), leader == cards.node_id)


class NodeDrill:
    """Supervises this node in both runs, and causes the faults that fall to its ranks."""

    def __init__(
        self,
        config: PlacementConfig,
        command: list[str] | None,
        seconds: float,
        party: Party,
        stop: StopFlag,
    ) -> None:
        """A `command` is stopped after `seconds`. Training ends where its `config` says."""
        self.config = config
        self.command = command
        self.seconds = seconds
        self.party = party
        self.folder = party.folder
        self.stop = stop
        self.causes = causes(config.launch)
        # Whether the calm run has ended well on all nodes.
        self.has_reference = False
        # What the ranks of a training run call. It is paced once the faults are planned.
        self._rank: Callable[..., bool] = training.TRAIN
        self.folder.create()
        self.supervisor = Supervisor(self.folder.nodes / f"{party.node}.log")

    def run(self) -> FatalError | None:
        """Goes through both runs. Returns the error that has ended the drill on any node."""
        try:
            self._calm_run()
            self.has_reference = True
            self._faulted_run()
        except FatalError as error:
            self.folder.record_error(error)
            return self.folder.error() or error
        finally:
            self.supervisor.close()
            for run in (self.folder.calm, self.folder.faulted):
                records.remove_weights(run)
        return None

    def _calm_run(self) -> None:
        run = self.folder.calm
        print_notice(f"the calm run begins in {run.path}")
        self._start(run)
        self._finish(run, self.seconds)
        if self.party.is_leader:
            records.remove_weights(run)

    def _faulted_run(self) -> None:
        run = self.folder.faulted
        steps = records.logged_steps(self.folder.calm)
        parts = len(self.causes) + 1
        if 0 < len(steps) < (fewest := fewest_steps(self.config.launch)):
            raise FatalError(
                f"the calm run has logged {len(steps)} step(s), and the faults need {fewest}"
            )
        numbered = enumerate(self.causes, start=1) if steps else ()
        plan = {steps[len(steps) * n // parts - 1]: cause for n, cause in numbered}
        self._rank = functools.partial(_PACED_RANK, self.folder, plan, len(steps) // parts)
        seconds = _training_seconds(self.folder.calm)
        print_notice(f"the run with faults begins in {run.path}")
        self._start(run)
        for cause in self.causes:
            # Each restart repeats some of a command's time, so these end well before the command.
            step = next((step for step in plan if plan[step] == cause), None)
            self._await_fault(cause, _has_reached(run, step, seconds / (parts + 1)))
        self._finish(run, seconds, steps[-1] if steps else None)

    def _start(self, run: RunDir) -> None:
        supervise = functools.partial(_supervise, self.command, self._rank)
        self.supervisor.start(supervise, settings.moved(self.config, str(run.path)))

    def _finish(self, run: RunDir, seconds: float, step: int | None = None) -> None:
        """Waits until the run has ended on all nodes. A command is stopped at `step` or by time."""
        is_enough = _has_reached(run, step, seconds)
        if self.command and self._while_running(lambda: is_enough() and self._own(run, 0)):
            with contextlib.redirect_stdout(io.StringIO()):
                ask_to_stop(run, wait=False)
        self._while_running(lambda: False)
        stage = run.path.name
        self.folder.mark(self.party.node, stage)
        patience = self.config.launch.join_timeout
        alive_at = time.monotonic()
        while self.folder.marked(stage) < self.party.size:
            self._pause(_POLL_SECONDS)
            if time.monotonic() - alive_at > patience:
                # A lost node that is not replaced waits here while the others train.
                if not looks_alive(run.path):
                    raise FatalError(
                        f"the drill of another node has ended; see {self.folder.nodes}"
                    )
                alive_at = time.monotonic()

    def _own(self, run: RunDir, rank: int) -> psutil.Process | None:
        """The process of a rank, if this node's supervisor has started it."""
        workers = records.workers(run)
        if not workers or workers[rank]["host"] != socket.gethostname():
            return None
        return self.supervisor.processes().get(workers[rank]["pid"])

    def _await_fault(self, cause: str, is_due: Callable[[], bool]) -> None:
        """Returns once the run has recovered from a fault, on whichever node that was caused."""

        def is_over() -> bool:
            if fault := self.folder.faults().get(cause):
                return fault.recovered_seconds is not None
            # Rank 0 writes the run's files, and its node is as a rule the coordinator.
            rank = -1 if cause == "crash" else 0
            if victim := is_due() and self._own(self.folder.faulted, rank):
                self._cause(cause, rank, victim)
            return False

        self._while_running(is_over)

    def _cause(self, cause: str, rank: int, victim: psutil.Process) -> None:
        """Causes a fault, and times its recovery on this node's clock alone."""
        run = self.folder.faulted
        workers = records.workers(run)
        steps = records.logged_steps(run)
        fault = Fault(
            cause,
            steps[-1] if steps else None,
            None if cause == "node_lost" else workers[rank]["rank"],
            socket.gethostname(),
            _size(run.metrics.path),
        )
        offset = _size(run.events.path)
        began = time.monotonic()
        if cause == "node_lost":
            fault.then = self._without_this_node(workers)
            # As in a power cut, the others get no answer and no reset.
            self.supervisor.signal_all(signal.SIGSTOP)
        else:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGKILL if cause == "crash" else signal.SIGSTOP)
        self.folder.record(fault)
        when = f" after step {fault.step}" if steps else ""
        print_notice(f"{FAULTS[cause]} on {fault.host}{when}")
        limit = _NOTICE_SECONDS + 4 * self.config.launch.node_timeout
        if not self._follow(lambda: records.events(run, "failure", offset), limit):
            raise FatalError(f"{fault} was not noticed")
        fault.noticed_seconds = time.monotonic() - began
        self.folder.record(fault)
        if cause == "node_lost":
            self.supervisor.close()
        if fault.then == "replaced":
            self.supervisor = Supervisor(self.supervisor.log)
            self._start(run)
        if not (row := self._follow(lambda: _back_at_work(run, fault, offset))):
            raise FatalError(f"the run has ended without training again after {fault}")
        fault.recovered_seconds = time.monotonic() - began
        if fault.step is not None:
            resume = records.events(run, "resume", offset)
            fault.next_step = row["step"]
            fault.repeated = max(0, fault.step + 1 - row["step"])
            fault.source = resume[-1]["source"] if resume else None
        self.folder.record(fault)

    def _without_this_node(self, workers: list[Row]) -> str:
        """How the run goes on when it loses this node, as `Fault.then` has it."""
        config = self.config
        if self.party.size > config.launch.nodes:
            return "spare"
        fewest = config.launch.fewest_nodes
        if isinstance(config, Config):
            own = self.supervisor.processes()
            ranks = sum(w["pid"] in own and w["host"] == socket.gethostname() for w in workers)
            fewest = node_counts(config, ranks)[0]
        elif sizes := self.folder.faulted.restarts().get("sizes"):  # What suits a script.
            ranks = len(workers) // self.party.size
            fewest = min(n for n in range(fewest, self.party.size + 1) if n * ranks in sizes)
        return "shrunk" if fewest < self.party.size else "replaced"

    def _while_running(self, condition: Callable[[], T]) -> T | None:
        """Waits for a true value of `condition`, for as long as this node takes part in the run."""
        while self.supervisor.is_busy():
            if value := condition():
                return value
            self._pause(_POLL_SECONDS)
        return None

    def _follow(self, condition: Callable[[], T], seconds: float | None = None) -> T | None:
        """Waits for a true value of `condition`, until the run's end or for `seconds`."""
        began = time.monotonic()
        alive_at = began
        run = self.folder.faulted
        while True:
            has_ended = run.events.last().get("event") == "finish"
            if value := condition():
                return value
            now = time.monotonic()
            if self.supervisor.is_busy():
                alive_at = now
            elif now - alive_at > self.config.launch.join_timeout:
                has_ended = not looks_alive(run.path)
                alive_at = now
            if has_ended or (seconds and now - began > seconds):
                return None
            self._pause(_TIMING_SECONDS)

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if self.stop.raised:
            raise FatalError("the drill was interrupted")
        if error := self.folder.error():
            raise error


def _supervise(
    command: list[str] | None, rank: Callable[..., bool], config: Any, stop: StopFlag
) -> int:
    if command:
        return training.run_command(config, command, stop)
    return training.run(config, time.time(), stop, rank)


def _has_reached(run: RunDir, step: int | None, seconds: float) -> Callable[[], bool]:
    """A condition: that `step` is logged, or without one that the ranks have run for `seconds`."""
    if step:
        return lambda: run.metrics.last().get("step", 0) >= step
    deadline = functools.cache(lambda: time.monotonic() + seconds)
    return lambda: bool(records.workers(run)) and time.monotonic() > deadline()


def _back_at_work(run: RunDir, fault: Fault, offset: int) -> Row | None:
    """The row of the first step after a fault. If the run logs no steps, that of a new rank."""
    rows = records.training_rows(run, fault.offset)  # First, as their events come before them.
    starts = records.events(run, "worker_start", offset)
    if not starts or fault.step is None:
        return starts[0] if starts and records.workers(run) else None
    # A resumed run may first write the row of the step that it has restored.
    restored = [event["step"] for event in records.events(run, "resume", offset)]
    new = (row for row in rows if row["time"] >= starts[0]["time"])
    return next((row for row in new if [row["step"]] != restored[-1:]), None)


def _training_seconds(run: RunDir) -> float:
    """The time from the start of a run's first ranks to its end."""
    starts = records.events(run, "worker_start")
    return run.events.last()["time"] - starts[0]["time"] if starts else 0.0


def _size(file: Path) -> int:
    return len(file.read_bytes()) if file.exists() else 0
