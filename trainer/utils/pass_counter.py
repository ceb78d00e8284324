"""Counts the passes that a rank's device has really got through."""

import contextlib
import threading
from collections import deque
from typing import Any

import torch


class PassCounter:
    """Takes marks from the threads that compute, and is read by one other thread.

    A GPU's host only enqueues work, so there a mark is an event, which counts once it is reached.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._count = 0
        # Bounded, since a run without a watchdog never reads them.
        self._events: deque[Any] = deque(maxlen=4096)
        self._reading = threading.Lock()

    def mark(self, *_: Any) -> None:
        """Marks the present point in the device's work. It can serve as a hook."""
        if self._device.type != "cuda":
            self._count += 1
            return
        event = torch.cuda.Event()
        event.record()
        self._events.append(event)

    def read(self) -> tuple[int, bool]:
        """Returns how many marks the device has reached, and whether some are still ahead of it."""
        with self._reading:
            if self._events:
                # A new thread would open a context on GPU 0. A GPU's error is the step's to raise.
                with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
                    while self._events and self._events[0].query():
                        self._events.popleft()
                        self._count += 1
        return self._count, bool(self._events)

    def forget(self) -> None:
        """Drops the marks. A reader that is within CUDA as Python shuts down aborts the process."""
        with self._reading:
            self._events.clear()
