"""Watches a node's GPUs from its supervisor, since an Xid often ends or hangs the rank."""

import sys
import threading
import time

from trainer.health.gpu import Gpu
from trainer.health.rules import FaultDetector

_PERIOD_SECONDS = 1.0
_LAST_READING_SECONDS = 2.0


class GpuWatch:
    """Reads each GPU in a thread of its own, because NVML may hang on a broken one."""

    def __init__(self) -> None:
        # What is wrong with one of them, if anything.
        self.fault = ""
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()

    @property
    def count(self) -> int:
        """How many GPUs it has been given."""
        return len(self._threads)

    def add(self, uuid: str) -> None:
        """Starts to watch a GPU."""
        self._threads.append(threading.Thread(target=self._watch, args=(uuid,), daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        """Takes a last reading, which shows the Xid that has just ended a rank."""
        self._closing.set()
        deadline = time.monotonic() + _LAST_READING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _watch(self, uuid: str) -> None:
        gpu = Gpu(uuid)
        detector = FaultDetector(patience=sys.maxsize)  # A slowdown is the ranks' to report.
        closing = False
        while not (closing or self.fault):
            closing = self._closing.wait(_PERIOD_SECONDS)
            if fault := detector.judge(gpu.read()):
                self.fault = f"{fault}; {fault.advice}"
        gpu.close()
