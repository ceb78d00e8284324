"""Writes a log file for each rank and attempt."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from trainer.config.secrets import scrub
from trainer.utils.output import printable

log = logging.getLogger("trainer")


class _Handler(logging.Handler):
    """Appends each line to a file. While the disk fails, lines are lost and training goes on."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path.absolute()
        self._append("")

    def emit(self, record: logging.LogRecord) -> None:
        """Writes a record, without secrets or escape codes."""
        self._append(f"{printable(scrub(self.format(record)))}\n")

    def _append(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Sends our log lines, and the traceback of a failure, to `path`."""
    handler = _Handler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    except Exception:
        log.exception("this rank failed")
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
