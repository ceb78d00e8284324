"""File operations that a kill at any moment cannot leave half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainer.utils.errors import Unavailable


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a new file, which durably takes the place of `path` if the block ends well."""
    # One name, so that the next try overwrites what a kill has left of a large file.
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.touch(mode)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    fsync_path(path.parent)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Durably replaces the file's content, so that a reader sees the old or the new."""
    raw = content.encode() if isinstance(content, str) else content
    with contextlib.suppress(OSError):
        # An unchanged file is not written again, because each flush delays a restart.
        if path.read_bytes() == raw:
            return
    with replacing(path, mode) as file:
        file.write(raw)


def fsync_path(path: Path) -> None:
    """Flushes a folder's entries, or a file's content, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_writable(key: str, path: Path) -> None:
    """Raises `Unavailable` unless `path` is a writable folder or can be made one."""
    path = path.absolute()
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise Unavailable(f"{key}={path} cannot be used: {nearest} is not a writable folder")
