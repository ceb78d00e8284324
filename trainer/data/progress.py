"""A bar for long work before training, or now and then a line where there is no terminal."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

_QUIET_SECONDS = 0.5
_LINE_SECONDS = 15.0


class ProgressBar(contextlib.ExitStack):
    """Shows the progress of long work on rank 0, and calls `beat` to tell the watchdog."""

    def __init__(self, title: str, total: int, beat: Callable[[], None]) -> None:
        super().__init__()
        self.title = title
        self.total = max(total, 1)
        self.done = 0
        self._beat = beat
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._bar: Any = None
        self._due = time.monotonic() + (_QUIET_SECONDS if self._is_terminal else _LINE_SECONDS)

    def advance(self, amount: int) -> None:
        """Counts `amount` more work as done. If an update is due, it beats and shows it."""
        self.done += amount
        if (now := time.monotonic()) < self._due:
            return
        self._beat()
        self._due = now + (0.1 if self._is_terminal else _LINE_SECONDS)
        if os.environ.get("RANK", "0") == "0":
            with contextlib.suppress(OSError):
                self._show()

    def section(self) -> Callable[[int], None]:
        """A function that takes how much of the work that begins now has been done so far."""
        start = self.done
        return lambda done: self.advance(start + done - self.done)

    def _show(self) -> None:
        if not self._is_terminal:
            print(f"{self.title}: {self.done / self.total:.0%}", file=sys.stderr, flush=True)
            return
        if not self._bar:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._task = bar.add_task(self.title, total=self.total)
            self._bar = self.enter_context(bar)
        self._bar.update(self._task, completed=self.done, refresh=True)
