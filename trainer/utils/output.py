"""Keeps output harmless: a full pipe must not stop a run, nor a text drive the terminal."""

import contextlib
import re
import select
import sys
from typing import TextIO

# All control characters but the tab and the line feed, and those that reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with its control characters written out, as Python would in a string."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_notice(line: str) -> None:
    """Prints a line of Pitstop's own to stderr, unless that would wait or fail."""
    with contextlib.suppress(OSError):  # The terminal may have gone.
        if not is_blocked(sys.stderr):
            print(f"pitstop: {printable(line)}", file=sys.stderr, flush=True)


def is_blocked(stream: TextIO | None, seconds: float = 0.0) -> bool:
    """Whether a line written to `stream` would wait for its reader, even after `seconds`."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be closed, or no file.
        poll = select.poll()
        poll.register(stream, select.POLLOUT)  # type: ignore[arg-type]
        return not poll.poll(1000 * seconds)
    return False
