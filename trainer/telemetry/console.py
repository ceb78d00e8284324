"""Shows progress: as a live bar on a terminal, and as plain lines anywhere else."""

import contextlib
import datetime
import os
import sys
import time
from collections import deque

from trainer.config.schema.stages import Stages
from trainer.run.records import Row
from trainer.utils.output import is_blocked, printable

_REDRAW_SECONDS = 0.25
# How many lines wait while nobody reads them, and for how long at the end.
_MOST_UNREAD = 10_000
_CLOSING_SECONDS = 2.0


class MessageConsole:
    """Prints only messages, for a script that shows its own progress."""

    def __init__(self) -> None:
        self._unread: deque[str] = deque(maxlen=_MOST_UNREAD)

    def say(self, line: str) -> None:
        """Prints a message. If the output is not being read, it is kept for later."""
        self._unread.append(printable(line))
        self._flush()

    def _flush(self, patience: float = 0.0) -> None:
        # A closed pipe, as after `| head`, must not end training. Two threads may be here.
        with contextlib.suppress(OSError, IndexError):
            while self._unread and not is_blocked(sys.stdout, patience):
                self._print(self._unread.popleft())

    def _print(self, line: str) -> None:
        print(line, flush=True)

    def training(self, row: Row) -> None:
        """Shows nothing of a training row."""

    def advance(self, step: int) -> None:
        """Does nothing, since there is no bar to move."""

    def close(self) -> None:
        """Prints the lines that have waited for a reader, if one comes soon."""
        self._flush(_CLOSING_SECONDS)


class PlainConsole(MessageConsole):
    """Also prints a line for each training row, as suits a file or a pipe."""

    def __init__(self, last_step: int, stages: Stages) -> None:
        super().__init__()
        self.last_step = last_step
        self.stages = stages

    def training(self, row: Row) -> None:
        """Prints a training row's step, loss, gradient norm, rate, speed, memory and time left."""
        self.say(f"step {row['step']}/{self.last_step}  {self._figures(row)}")

    def _figures(self, row: Row) -> str:
        unit = "tokens" if "tokens_per_s" in row else "samples"
        left = self.stages.samples(row["step"], self.last_step) / row["samples_per_s"]
        figures = [f"{key} {row[key]:.4f}" for key in row if key.partition("_")[0] == "loss"]
        figures += [f"{key} {row[key]:.3g}" for key in ("grad_norm", "lr") if key in row]
        if "epoch" in row:
            figures.append(f"epoch {row['epoch']:.2f}")
        figures.append(f"{row[f'{unit}_per_s']:,.0f} {unit}/s")
        if "mfu" in row:
            figures.append(f"MFU {row['mfu']:.0%}")
        figures.append(f"{row['memory_gib']:.1f} GiB")
        figures.append(f"{datetime.timedelta(seconds=round(left))} left")
        return "  ".join(figures)


class LiveConsole(PlainConsole):
    """Draws a progress bar on a terminal, with messages above it."""

    def __init__(self, last_step: int, stages: Stages) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress

        super().__init__(last_step, stages)
        # Drawn from the training thread: a thread of its own would take the GIL in mid-step.
        self._bar = Progress(
            BarColumn(None), MofNCompleteColumn(), "{task.description}", auto_refresh=False
        )
        self._task = self._bar.add_task("starting", total=last_step)
        self._drawn = 0.0

    def _print(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def training(self, row: Row) -> None:
        """Puts a training row's figures beside the bar."""
        figures = printable(self._figures(row))
        self._bar.update(self._task, completed=row["step"], description=figures)

    def advance(self, step: int) -> None:
        """Moves the bar to `step` and redraws it, at most four times a second."""
        if time.monotonic() - self._drawn > _REDRAW_SECONDS and not is_blocked(sys.stdout):
            self._bar.update(self._task, completed=step)
            with contextlib.suppress(OSError):
                if not self._drawn:
                    self._bar.start()
                    # A killed rank could not bring the cursor back.
                    self._bar.console.show_cursor(True)
                self._bar.refresh()
            self._drawn = time.monotonic()

    def close(self) -> None:
        """Stops the bar."""
        super().close()
        with contextlib.suppress(OSError):
            if not is_blocked(sys.stdout):
                self._bar.stop()


def open_console(last_step: int, stages: Stages) -> PlainConsole:
    """Returns a live console if standard output is a capable terminal, else a plain one."""
    live = sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    console_class = LiveConsole if live else PlainConsole
    return console_class(last_step, stages)


def describe_evaluation(row: Row) -> str:
    """Formats an evaluation's row as one line for the console."""
    scores = {k: v for k, v in row.items() if k not in ("step", "time") and "val_count" not in k}
    count = sum(value for key, value in row.items() if key.partition("/")[0] == "val_count")
    shown = [f"{key} {value:.4f}" for key, value in scores.items()]
    return printable("  ".join([f"step {row['step']}", *shown, f"on {count:,} targets"]))
