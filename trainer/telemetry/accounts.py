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


def open_totals(run: RunDir, launched_at: float, ranks: int) -> tuple[Totals, str]:
    """Returns the ledger's totals up to now, and the account to charge until a step is done."""
    submitted = min(float(run.job().get("submitted", launched_at)), launched_at)
    totals = ledger.latest(run) or Totals(submitted, submitted)
    recent = run.metrics.recent() + [e for e in run.events.recent() if e["event"] == "failure"]
    reached = max((row["step"] for row in recent if row["time"] > totals.time), default=0)
    same_launch = bool(totals.ranks) and totals.time > launched_at
    if reached > totals.step > 1:  # The last attempt went on after its last row.
        pace = totals.seconds["training"] / (totals.step - 1)
        ended = min(totals.time + (reached - totals.step) * pace, max(r["time"] for r in recent))
        totals.charge_until("training", ended)
    ledger.charge_last_failure(run, totals)
    totals.step = max(totals.step, reached)
    totals.ranks = ranks
    account = "recovery" if same_launch or not totals.closed else "start_up"
    totals.charge_until("queueing", launched_at)
    totals.charge_until(account, time.time())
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
        totals.closed = closed
        if joules is not None:
            totals.joules = self._earlier_joules + joules
        return vars(totals) | {"seconds": {k: round(v, 4) for k, v in totals.seconds.items()}}
