"""What recovery knows of a loop: its state, its step, and what it has logged."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Protocol

from trainer.checkpoint.format import Progress
from trainer.checkpoint.saved import SavedState
from trainer.data import DataInfo
from trainer.distributed.world import World
from trainer.run.directory import Attempt, RunDir
from trainer.run.ledger import Totals, read_clock
from trainer.run.records import Row
from trainer.telemetry.accounts import Accounts, open_totals
from trainer.telemetry.reporter import Reporter
from trainer.telemetry.speed import SpeedMeter
from trainer.training.setup.stream_state import StreamState
from trainer.training.supervision import Supervision
from trainer.utils.errors import using_storage


class RunState(Protocol):
    """All that a snapshot or a checkpoint holds, as one rank has it."""

    world: World
    progress: Progress
    # What the manifest says of the data.
    info: DataInfo
    # The other names of tied weights.
    aliases: dict[str, str]
    # The places in users' iterable data sets.
    stream_state: StreamState

    def collect(self) -> dict[str, Any]:
        """This rank's part, by key. All ranks call it together."""

    def saved_progress(self) -> Progress:
        """The progress as a checkpoint has it."""

    def load(self, saved: SavedState) -> None:
        """Restores it and the progress. All ranks call it together."""


class Course:
    """One attempt's way through the steps, in our loop or a script's. All ranks use it together."""

    def __init__(
        self,
        state: RunState,
        reporter: Reporter,
        attempt: Attempt,
        supervision: Supervision,
        accounts: Accounts,
    ) -> None:
        self.state = state
        self.reporter = reporter
        self.attempt = attempt
        self.accounts = accounts
        self.world = state.world
        self.progress = state.progress
        self.heartbeat = supervision.heartbeat
        self.stop_signal = supervision.stop
        self.last_step = 0
        self.speed = SpeedMeter(0, None, None, self.heartbeat.running)
        # All that has been logged at the present step.
        self.scores: Row = {}
        # Whether the user's code logs too, so that a metric may yet appear.
        self.has_own_metrics = True
        # Whether a signal has cut an evaluation short.
        self.stopping = False
        # Whether the user's code has asked for a save, and whether it has changed the weights.
        self.save_requested = False
        self.weights_written = False

    @contextlib.contextmanager
    def outside_training(self, account: str) -> Iterator[None]:
        """Charges the time inside it to `account`, and leaves it out of the training speed."""
        with self.speed.paused(), self.accounts.charging(account):
            yield

    def stop(self) -> None:
        """Has the run end at this step, as the user's code has asked."""
        if not self.progress.stopped_at:
            self.progress.stopped_at = self.world.broadcast_object(time.time())

    def settle(self) -> None:
        """Records what has been put off so as not to wait for a GPU. The state is kept next."""

    def compare_replicas(self) -> None:
        """Raises `Corrupted` if the state is not fit to be kept."""

    def wait_for_records(self, seconds: float) -> None:
        """Gives a run directory that cannot be written the time that a save would get."""
        clock = self.heartbeat.running
        deadline = clock() + seconds
        stop = self.stop_signal
        while not self.reporter.flush() and clock() < deadline and not stop.raised:
            self.heartbeat.rest(1, lambda: stop.raised)


def open_accounts(run_dir: RunDir, supervision: Supervision, world: World) -> Accounts:
    """Takes up the ledger on rank 0. The ranks have just met, so they read their clocks now."""
    readings = world.gather_object((supervision.launch_seconds, read_clock()))
    totals = (Totals(0, 0), "start_up")
    if world.rank == 0:
        seconds = max(seconds for seconds, _ in readings)
        clocks = {name: now for _, clock in readings for name, now in clock.items()}
        with using_storage(run_dir.path):
            totals = open_totals(run_dir, seconds, supervision.proven, clocks, world.size)
    return Accounts(*totals, supervision.heartbeat.running)
