"""Charges each moment of an attempt to one account of the ledger."""

import contextlib
import time
from collections.abc import Iterator

from trainer.run import ledger
from trainer.run.directory import RunDir
from trainer.run.ledger import Totals
from trainer.run.records import Row
from trainer.utils.clock import RunningClock

_ROW_SECONDS = 1.0


def open_totals(
    run: RunDir, launch_seconds: float, proven: bool, clocks: dict[str, float], ranks: int
) -> tuple[Totals, str]:
    """Returns the ledger's totals up to now, and the account to charge until a step is done.

    The launch began `launch_seconds` ago, and is `proven` if it is known to have taken a step.
    `clocks` are the nodes' present readings, in the order of their ranks.
    """
    now = time.time()
    submitted = min(float(run.job().get("submitted", now)), now - launch_seconds)
    totals = ledger.latest(run) or Totals(submitted, submitted)
    gap = max(0, totals.measured_until(clocks) or now - totals.time)
    same_launch = bool(totals.ranks) and (proven or gap < launch_seconds)
    if same_launch:
        gap = min(gap, launch_seconds)
    recent = run.metrics.recent() + [e for e in run.events.recent() if e["event"] == "failure"]
    reached = max((row["step"] for row in recent if row["time"] > totals.time), default=0)
    trained = 0.0
    if reached > totals.step > 1:  # The last attempt went on after its last row.
        pace = totals.seconds["training"] / (totals.step - 1)
        seen = max(row["time"] for row in recent) - totals.time
        trained = min((reached - totals.step) * pace, seen, gap)
    # In seconds after the last row.
    failed = max(trained, min(ledger.seconds_to_last_failure(run, totals), gap))
    launched = max(failed, gap - launch_seconds)
    totals.charge("training", trained)
    totals.charge("recovery", failed - trained)
    totals.charge("queueing", launched - failed)
    totals.step = max(totals.step, reached)
    totals.ranks = ranks
    account = "recovery" if same_launch or not totals.closed else "start_up"
    totals.charge(account, gap - launched)
    names = list(clocks)
    totals.clocks = {name: clocks[name] for name in names[:1] + names[-1:]}
    return totals, account


class Accounts:
    """Adds an attempt's wall time to the ledger's totals, account by account."""

    def __init__(self, totals: Totals, opening: str, clock: RunningClock) -> None:
        self.totals = totals
        self._clock = clock
        self._suspended = clock.suspended
        # The account for all time until the first step is done, and empty from then on.
        self._opening = opening
        self._earlier_joules = totals.joules or 0.0
        self._since = clock()
        self._row_at = 0.0
        self._offsets = {name: then - time.monotonic() for name, then in totals.clocks.items()}

    def _charge(self, account: str) -> None:
        now = self._clock()
        self.totals.charge(account, now - self._since)
        self._since = now
        # A suspended job has given its ranks up, like one that waits in the queue.
        suspended = self._clock.suspended
        self.totals.charge("queueing", suspended - self._suspended)
        self._suspended = suspended

    def step(self, step: int, data_wait: float) -> None:
        """Charges the time of the step that has just ended.

        An attempt's first step may compile, so it is part of starting.
        """
        if self._opening or step <= self.totals.step:
            self._charge(self._opening or "repeated")
        else:
            data_wait = min(data_wait, self._clock() - self._since)
            self.totals.charge("data_wait", data_wait)
            self._since += data_wait
            self._charge("training")
        self._opening = ""
        self.totals.step = max(self.totals.step, step)

    def rebook_as_data_wait(self, seconds: float) -> None:
        """Corrects time that looked like training, in which another rank waited for its batch."""
        seconds = min(seconds, self.totals.seconds["training"])
        self.totals.charge("training", -seconds)
        self.totals.charge("data_wait", seconds)

    @contextlib.contextmanager
    def charging(self, account: str) -> Iterator[None]:
        """Charges the time spent in the block to `account`."""
        self._charge(self._opening or "training")
        try:
            yield
        finally:
            self._charge(account)

    def row(self, joules: float | None, closed: bool = False) -> Row | None:
        """Returns a row for the ledger if one is due, or if the attempt is `closed`."""
        if self._since < self._row_at and not closed:
            return None
        self._charge(self._opening or "training")
        totals = self.totals
        self._row_at = self._since + _ROW_SECONDS
        totals.time = time.time()
        totals.clocks = {n: round(time.monotonic() + by, 4) for n, by in self._offsets.items()}
        totals.closed = closed
        if joules is not None:
            totals.joules = self._earlier_joules + joules
        return vars(totals) | {"seconds": {k: round(v, 4) for k, v in totals.seconds.items()}}
