"""Tells whether anyone reads a stream, so that a full pipe need not stop a run."""

import contextlib
import select
from typing import TextIO


def is_blocked(stream: TextIO | None, seconds: float = 0.0) -> bool:
    """Whether a line written to `stream` would wait for its reader, even after `seconds`."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be closed, or no file.
        poll = select.poll()
        poll.register(stream, select.POLLOUT)  # type: ignore[arg-type]
        return not poll.poll(1000 * seconds)
    return False
