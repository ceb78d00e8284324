"""Fetches ranges before they are read, many at a time.

A `Source` takes part through its attribute `remote_ranges`: a `RangesOf`, or None if it is local.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import numpy as np

from trainer.data.remote import node_cache
from trainer.data.remote.node_cache import Range
from trainer.data.remote.stores import IN_FLIGHT

# Gives what `Source.batch` will read for these indices and this seed.
RangesOf = Callable[[np.ndarray, int], list[Range]]
Requests = dict[Range, Future[bytes]]

# A loader stays so many ranges or so many batches ahead, and always one batch.
_RANGES = 4 * IN_FLIGHT
_BATCHES = 32
_at_hand: ContextVar[Requests | None] = ContextVar("at_hand", default=None)
# Each process's backlog. Unlike an executor's, the threads that serve it do not hold up an exit.
_backlogs: dict[int, queue.SimpleQueue[tuple[Range, Future[bytes]]]] = {}


def ranges_of(source: Any) -> RangesOf | None:
    """The source's `remote_ranges`, if it has any."""
    return getattr(source, "remote_ranges", None)


def forwarded(name: str) -> Any:
    """The `remote_ranges` of a class that reads all its samples from its attribute `name`."""
    return property(lambda self: ranges_of(getattr(self, name)))


def request(ranges: Iterable[Range]) -> Requests:
    """Begins to fetch the ranges, in their order."""
    requests: Requests = {wanted: Future() for wanted in ranges}
    if not requests:
        return requests
    new: Any = queue.SimpleQueue()
    if (backlog := _backlogs.setdefault(os.getpid(), new)) is new:
        for _ in range(IN_FLIGHT):
            threading.Thread(target=_serve, args=[backlog], daemon=True).start()
    for item in requests.items():
        backlog.put(item)
    return requests


def _serve(backlog: queue.SimpleQueue[tuple[Range, Future[bytes]]]) -> None:
    while True:
        wanted, future = backlog.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(node_cache.read(wanted))
            except Exception as error:
                future.set_exception(error)


@contextlib.contextmanager
def using(requests: Requests) -> Iterator[None]:
    """Lets `read` take from these requests, in this thread and for the length of the block."""
    token = _at_hand.set(requests)
    try:
        yield
    finally:
        _at_hand.reset(token)
        for future in requests.values():
            future.cancel()


def read(wanted: Range) -> bytes:
    """The range, as it was fetched ahead, or else through the node's cache."""
    future = (_at_hand.get() or {}).get(wanted)
    # An outage may have ended since that request gave up.
    if not future or (future.done() and future.exception()):
        return node_cache.read(wanted)
    return future.result()


class Window:
    """The requests for the batches that one process loads next."""

    def __init__(self, ranges: Callable[[int], list[Range]]) -> None:
        self._ranges = ranges
        self._requests: dict[int, Requests] = {}

    def advance(self, batches: range) -> Requests:
        """Requests what the first few of `batches` need, and hands over those of the very first."""
        count = 0
        for ahead, batch in enumerate(batches[:_BATCHES]):
            if ahead > 1 and count >= _RANGES:
                break
            if batch not in self._requests:
                self._requests[batch] = request(self._ranges(batch))
            count += len(self._requests[batch])
        return self._requests.pop(batches[0])
