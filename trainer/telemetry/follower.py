"""The process that feeds one tracker the rows of `metrics.jsonl`, until standard input ends."""

import contextlib
import importlib
import os
import queue
import signal
import sys
import threading
from typing import Protocol

from trainer.config.schema import CommandConfig
from trainer.config.tree import part_from_tree
from trainer.run.directory import RunDir
from trainer.run.records import Row

_POLL_SECONDS = 0.5


class Tracker(Protocol):
    """A destination for metrics. `start(run, config)` in the module of its name makes it."""

    def write(self, step: int, time: float, scalars: Row) -> None:
        """Records the `scalars` of `step`, whose row was written at the Unix `time`."""

    def close(self, exit_code: int) -> None:
        """Flushes what has been written, and ends the tracker with the run's `exit_code`."""


def follow(name: str, run: RunDir, offset_file: int) -> None:
    """Starts the tracker `name`, and feeds it the metrics until input ends.

    It begins at the byte that the open `offset_file` names, and keeps that up to date.
    """
    config = part_from_tree(run.config(), CommandConfig)
    exit_codes: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(
        target=_watch_input, args=(exit_codes, config.log.tracker_timeout), daemon=True
    ).start()
    section = config.wandb if name == "wandb" else config.log
    tracker: Tracker = importlib.import_module(f"trainer.telemetry.{name}").start(run, section)
    exit_code = None
    while exit_code is None:
        with contextlib.suppress(queue.Empty):
            exit_code = exit_codes.get(timeout=_POLL_SECONDS)
        for row, row_end in run.metrics.read(int.from_bytes(os.pread(offset_file, 8, 0))):
            scalars = {key: value for key, value in row.items() if value is not None}
            tracker.write(scalars.pop("step"), scalars.pop("time"), scalars)
            os.pwrite(offset_file, row_end.to_bytes(8), 0)
    tracker.close(exit_code)


def _watch_input(exit_codes: queue.SimpleQueue[int], timeout: float) -> None:
    """Passes on the run's exit code from standard input, and kills this group `timeout` later.

    Input ends without one when the rank is killed, and then nobody else would end a hung tracker.
    """
    exit_codes.put((os.read(0, 1) or b"\1")[0])
    threading.Event().wait(timeout + 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    follow(sys.argv[1], RunDir(sys.argv[2]), int(sys.argv[3]))
