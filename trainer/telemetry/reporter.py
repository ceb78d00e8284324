"""Routes rows, events and messages. Every rank logs; only rank 0 writes anything shared."""

import contextlib
import logging
import threading
import time
from collections import deque
from typing import Any

from trainer.config.secrets import scrub
from trainer.run.directory import RunDir, event_row
from trainer.run.lease import Fence, Superseded
from trainer.run.records import JsonLines, Row, has_evaluation
from trainer.telemetry.console import MessageConsole, describe_evaluation
from trainer.telemetry.trackers import Trackers
from trainer.utils.errors import EXIT_INTERRUPTED

log = logging.getLogger(__name__)
_EXIT_CODES = {"finish": 0, "interrupted": EXIT_INTERRUPTED}
# How many rows wait while the run directory cannot be written, and how often it is tried.
_MOST_UNWRITTEN = 100_000
_RETRY_SECONDS = 1.0


class Reporter:
    """The reporter of every rank but rank 0. It writes to the rank's own log and nowhere else."""

    # What the trackers are told at the end: a failure, unless an event says otherwise.
    exit_code = 1

    def row(self, row: Row) -> None:
        """Does nothing, since only rank 0 writes metrics."""

    def event(self, event: str, **fields: Any) -> None:
        """Logs an event with its fields."""
        log.info("%s %s", event, fields)

    def say(self, line: str) -> None:
        """Logs a message for the user."""
        log.info("%s", line)

    def health(self, row: Row) -> None:
        """Takes a row of health readings, which only rank 0 records."""

    def ledger(self, row: Row | None) -> None:
        """Takes a row of the ledger, which only rank 0 records."""

    def advance(self, step: int) -> None:
        """Takes the step that has just ended, which only rank 0 shows."""

    def flush(self) -> bool:
        """Says that no row waits to be written."""
        return True

    def close(self, patient: bool) -> None:
        """Ends reporting. Only rank 0 has anything to close."""


class LeadReporter(Reporter):
    """Rank 0's reporter, which also writes to the run's files and the console."""

    def __init__(
        self,
        run: RunDir,
        fence: Fence,
        console: MessageConsole,
        trackers: Trackers,
        tracker_timeout: float,
    ) -> None:
        self.run = run
        self.fence = fence
        self.console = console
        # The thread that saves has events too.
        self._lock = threading.RLock()
        self._unwritten: deque[tuple[JsonLines, Row]] = deque(maxlen=_MOST_UNWRITTEN)
        self._failed_at: float | None = None
        self.trackers = trackers
        self.tracker_timeout = tracker_timeout

    def row(self, row: Row) -> None:
        """Appends a row to `metrics.jsonl`, shows it, and revives any tracker that has died."""
        self._write(self.run.metrics, row)
        if has_evaluation(row):
            self.say(describe_evaluation(row))
        elif "samples_per_s" in row:
            self.console.training(row)
        for complaint in self.trackers.revive():
            self.say(complaint)

    def event(self, event: str, **fields: Any) -> None:
        """Logs an event, and appends it to `events.jsonl`. Any thread may call it."""
        super().event(event, **fields)
        self.exit_code = _EXIT_CODES.get(event, self.exit_code)
        self._write(self.run.events, event_row(event, fields))

    def _write(self, file: JsonLines, row: Row) -> None:
        """Appends a row, or keeps it in memory until the run directory can be written again."""
        with self._lock:
            self._unwritten.append((file, row))
            if not self._failed_at or time.monotonic() - self._failed_at > _RETRY_SECONDS:
                self.flush()

    def flush(self) -> bool:
        """Writes the rows that wait, and says whether all are written."""
        with self._lock:
            try:
                self.fence.check_if_due()
                while self._unwritten:
                    file, row = self._unwritten[0]
                    file.append(row)
                    self._unwritten.popleft()
            except OSError as error:
                if not self._failed_at:
                    self.say(
                        f"warning: cannot write to {self.run.path}: {error.strerror or error}; "
                        "metrics and events wait in memory"
                    )
                self._failed_at = time.monotonic()
                return False
            if self._failed_at:
                self.say(f"{self.run.path} can be written again")
            self._failed_at = None
            return True

    def say(self, line: str) -> None:
        """Logs a message, and prints it without any secrets."""
        super().say(line)
        self.console.say(scrub(line))

    def health(self, row: Row) -> None:
        """Appends a row to `health.jsonl`."""
        self._append(self.run.health, row)

    def ledger(self, row: Row | None) -> None:
        """Appends a row, if there is one, to `ledger.jsonl`."""
        if row:
            self._append(self.run.ledger, row)

    def _append(self, file: JsonLines, row: Row) -> None:
        with contextlib.suppress(OSError):  # Training needs neither file.
            self.fence.check_if_due()
            file.append(row)

    def advance(self, step: int) -> None:
        """Moves the console's progress bar to `step`."""
        self.console.advance(step)

    def close(self, patient: bool) -> None:
        """Closes the console and, if `patient`, waits for the trackers to finish."""
        self.console.close()
        if self._unwritten:
            with contextlib.suppress(Superseded):
                self.flush()
        if not patient:  # A restart must not wait. They end by themselves when this process does.
            return
        for complaint in self.trackers.close(self.exit_code, self.tracker_timeout):
            self.say(complaint)
