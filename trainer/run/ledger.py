"""Where a run's wall time went. Each row of `ledger.jsonl` holds the totals since its start.

Wall clocks jump, and differ between nodes. So time is measured on a node's monotonic clock
wherever both ends of a span have read the same one.
"""

import contextlib
import functools
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.run.directory import RunDir
from trainer.run.records import known_fields

ACCOUNTS = (
    "training",
    "data_wait",
    "saving",
    "evaluation",
    "pacing",
    "start_up",
    "recovery",
    "repeated",
    "queueing",
)
# If wall clocks put a failure or an exit longer than this after the last row, they are wrong.
_LONGEST_UNMEASURED = 2 * 3600.0


def read_clock() -> dict[str, float]:
    """This node's monotonic time, under a name that all who share that clock give it."""
    return {_clock_name(): time.monotonic()}


@functools.cache
def _clock_name() -> str:
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        name += str(Path("/proc/self/ns/time").stat().st_ino)
    return name


@dataclass
class Totals:
    """One row of the ledger: the seconds in each account, from `began` up to `time`."""

    began: float
    time: float
    # The highest step that the run has reached.
    step: int = 0
    # Whether the attempt ended cleanly.
    closed: bool = True
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(ACCOUNTS, 0.0))
    rank_seconds: float = 0.0
    ranks: int = 0
    joules: float | None = None
    # What `read_clock` gave at `time` on the first and the last node, so that one may be lost.
    clocks: dict[str, float] = field(default_factory=dict)

    def charge(self, account: str, seconds: float) -> None:
        """Adds `seconds` to an account. Time in the queue uses no ranks."""
        self.seconds[account] += seconds
        if account != "queueing":
            self.rank_seconds += seconds * self.ranks

    def measured_until(self, clocks: dict[str, float]) -> float | None:
        """The seconds from this row up to those readings, or None if they are of other clocks."""
        return next((clocks[c] - then for c, then in self.clocks.items() if c in clocks), None)

    def seconds_until(self, moment: float, clocks: dict[str, float]) -> float:
        """The seconds from this row up to a later `moment` of its launch, or 0 if unknown."""
        seconds = self.measured_until(clocks)
        if seconds is None:
            seconds = moment - self.time if moment - self.time < _LONGEST_UNMEASURED else 0
        return max(0, seconds)


def latest(run: RunDir) -> Totals | None:
    """The totals in the ledger's last row, or None if it has none."""
    row = run.ledger.last()
    return Totals(**known_fields(Totals, row)) if row else None


def charge_shutdown(run: RunDir, launched_at: float) -> None:
    """Writes a launch's last row, once its ranks have exited.

    The time that shutting down took counts as `start_up`.
    """
    if not (totals := latest(run)):
        return
    now = time.time()
    seconds = totals.seconds_until(now, read_clock())
    if 0 < seconds < now - launched_at:
        totals.charge("start_up", seconds)
        totals.time = now
        totals.clocks = {name: then + seconds for name, then in totals.clocks.items()}
        run.ledger.append(vars(totals))


def seconds_to_last_failure(run: RunDir, totals: Totals) -> float:
    """The time from the last row up to a later failure, for which a hang has written no row."""
    failures = [event for event in run.events.recent() if event["event"] == "failure"]
    if not failures:
        return 0
    return totals.seconds_until(failures[-1]["time"], failures[-1].get("clocks", {}))


def statement(run: RunDir) -> dict[str, Any] | None:
    """Sums up the ledger, with goodput, energy and cost.

    What was not measured or priced is None.
    """
    if not (totals := latest(run)):
        return None
    totals.charge("recovery", seconds_to_last_failure(run, totals))
    prices = run.config().get("cluster", {}) if run.has_config() else {}
    wall = sum(totals.seconds.values())
    kwh = totals.joules and totals.joules / 3.6e6
    amounts = ((prices.get("price"), totals.rank_seconds / 3600), (prices.get("energy_price"), kwh))
    costs = [price * amount for price, amount in amounts if price is not None and amount]
    return {
        "wall_seconds": wall,
        "seconds": totals.seconds,
        "goodput": totals.seconds["training"] / max(wall - totals.seconds["queueing"], 1e-9),
        "rank_hours": totals.rank_seconds / 3600,
        "kwh": kwh,
        "cost": sum(costs) if costs else None,
    }
