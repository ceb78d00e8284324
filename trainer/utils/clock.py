"""Clocks that leave out the time in which a job is suspended."""

import threading
import time

_SHORTEST_SUSPENSION = 1.0
# Reading the CPU time is a system call, which not every step should pay for.
_CPU_READING_SECONDS = 0.05


class AwakeClock:
    """A clock that counts only time in which this process ran.

    Suspending a job therefore trips no timeout. The clock has to be read at least every
    `longest_gap` seconds.
    """

    def __init__(self, longest_gap: float = 2.0) -> None:
        self._longest_gap = longest_gap
        self._read_at = time.monotonic()
        self._total = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(max(now - self._read_at, 0), self._longest_gap)
        self._read_at = now
        return self._total


class RunningClock:
    """A clock for measuring, which stands still while the process is suspended.

    Some thread has to read it several times a second. A longer gap in which the process has used
    next to no CPU time is a suspension.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = time.perf_counter()
        self._cpu_at = time.process_time()
        # The seconds that it has left out.
        self.suspended = 0.0

    def __call__(self) -> float:
        with self._lock:
            now = time.perf_counter()
            gap = now - self._read_at
            if gap > _CPU_READING_SECONDS:
                cpu = time.process_time()
                used = cpu - self._cpu_at
                if gap > _SHORTEST_SUSPENSION and used < gap / 2:
                    self.suspended += gap - used
                self._read_at = now
                self._cpu_at = cpu
            return now - self.suspended
