"""Keeps track of storage that fails, and of when to try it again."""

from collections.abc import Callable

from trainer.checkpoint.cadence import retry_pause
from trainer.telemetry.reporter import Reporter
from trainer.utils.durations import format_duration
from trainer.utils.errors import SaveError

_SHORTEST_PAUSE = 0.5
_WARNING_SECONDS = 60.0


class Outage:
    """The time from a save that has failed to the next one that succeeds."""

    def __init__(self, limit: float, clock: Callable[[], float], reporter: Reporter) -> None:
        """`limit` is `checkpoint.retry_seconds`."""
        self.limit = limit
        self.clock = clock
        self.reporter = reporter
        # The last save's error, for as long as the outage lasts.
        self.error: SaveError | None = None
        self._began = 0.0
        self._retry_at = 0.0
        self._warned_at = 0.0

    def note_failure(self, error: SaveError) -> None:
        """Begins or prolongs the outage, and warns of it once a minute."""
        now = self.clock()
        if not self.error:
            self._began = now
        if not self.error or now - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now
            left = format_duration(max(0, self._began + self.limit - now))
            self.reporter.say(f"warning: {error}; trying again for up to {left}")
        self.error = error
        self._retry_at = now + max(_SHORTEST_PAUSE, retry_pause(now - self._began))

    def note_success(self, step: int) -> None:
        """Ends the outage, if there is one."""
        if self.error:
            self.reporter.say(f"saving works again: step {step} is saved")
        self.error = None

    @property
    def seconds_to_retry(self) -> float:
        """How long to wait before the next save is tried."""
        return max(0.0, self._retry_at - self.clock())

    @property
    def has_expired(self) -> bool:
        """Whether the outage has lasted for longer than the run waits."""
        return bool(self.error) and self.clock() - self._began >= self.limit
