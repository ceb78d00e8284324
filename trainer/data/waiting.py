"""Lets whatever loads a rank's data say that it is slow and not stuck.

The state lies in shared memory, so that it reaches the rank's threads and its forks alike.
"""

import mmap
import time

_SIGN = slice(0, 8)
_LONGEST = slice(8, 16)
_STOP = 16
_shared = mmap.mmap(-1, _STOP + 1)


def start_afresh() -> None:
    """Parts this process from the one that it was forked from. A rank calls it as it begins."""
    global _shared
    _shared = mmap.mmap(-1, _STOP + 1)


def still_waiting() -> None:
    """Says that the data is getting on or being retried, which restarts the hang timeout.

    Call it a few times a second, and only for work that ends or fails by itself.
    """
    _shared[_SIGN] = time.monotonic_ns().to_bytes(8)


def last_sign() -> bytes:
    """A value that changes with each call of `still_waiting`."""
    return _shared[_SIGN]


def allow(seconds: float) -> None:
    """Says that a wait for the data may last so long, and so may that of any other rank."""
    if seconds > longest():
        _shared[_LONGEST] = round(min(seconds, 1e9)).to_bytes(8)


def longest() -> int:
    """The most seconds that have been allowed."""
    return int.from_bytes(_shared[_LONGEST])


def ask_to_stop() -> None:
    """Says that the run has to save and end, and so cannot wait out an outage."""
    _shared[_STOP] = 1


def is_stopping() -> bool:
    """Whether `ask_to_stop` has been called."""
    return bool(_shared[_STOP])
