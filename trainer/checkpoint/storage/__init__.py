"""Defines how checkpoints are stored and committed atomically, and does so on a file system."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from trainer.checkpoint.format import MANIFEST
from trainer.run.lease import Fence
from trainer.utils.files import fsync_path, write_atomically

_STAGING_PREFIX = ".writing_"


class Storage(Protocol):
    """A place that holds checkpoints, such as a folder or a prefix in S3.

    Names are relative to `url`. Every rank may `create`; only rank 0 calls the other methods that
    write.
    """

    url: str

    def names(self, folder: str = "") -> list[str]:
        """Lists `folder`, without the checkpoints that are still being written or removed."""

    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading."""

    def take_over(self, fence: Fence) -> None:
        """Removes what earlier writers left unfinished, so that none of them can commit."""

    def leave(self) -> None:
        """Cleans up after this writer, once it has finished."""

    def begin(self, folder: str) -> str:
        """Starts a checkpoint, and gives the place for its files."""

    def create(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Opens a new file for writing. The file is durable once the block ends."""

    def put(self, name: str, content: bytes) -> None:
        """Adds a file to a committed checkpoint, all at once. It needs no `take_over`."""

    def commit(self, folder: str, manifest: bytes) -> None:
        """Adds the manifest to a begun checkpoint, and makes the checkpoint exist all at once."""

    def abandon(self, folder: str) -> None:
        """Deletes a checkpoint that was begun and not committed."""

    def remove(self, folder: str) -> None:
        """Deletes a committed checkpoint."""

    def rename(self, folder: str, new: str) -> None:
        """Gives a committed checkpoint the name `new`."""


def open_storage(url: str) -> Storage:
    """Returns the storage for an `s3://` URL or a path."""
    if url.startswith("s3://"):
        from trainer.checkpoint.storage.s3 import S3

        return S3(url)
    return FileSystem(Path(url))


class FileSystem:
    """The `Storage` for a folder on a local or shared file system.

    Each change is a rename out of, or into, this writer's own staging folder. A new writer removes
    the old staging folders. Whatever a frozen writer was about to do then fails.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = str(path)
        self._made = False

    def _make(self) -> None:
        self.path.mkdir(exist_ok=True, parents=True)
        self._made = True

    def names(self, folder: str = "") -> list[str]:
        """Lists `folder`, or nothing if it does not exist."""
        path = self.path / folder
        return [entry.name for entry in path.iterdir()] if path.is_dir() else []

    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading."""
        return (self.path / name).open("rb")

    def take_over(self, fence: Fence) -> None:
        """Makes this writer's staging folder, and removes those of earlier writers."""
        self._make()
        old = list(self.path.glob(f"{_STAGING_PREFIX}*"))
        self._staging = self.path / f"{_STAGING_PREFIX}{secrets.token_hex(8)}"
        self._staging.mkdir()
        self._fence = fence
        # Now either our successor will see this folder, or we see that there is a successor.
        fence.check()
        for staging in old:
            with contextlib.suppress(FileNotFoundError):
                self.remove(staging.name)

    def leave(self) -> None:
        """Removes this writer's staging folder."""
        shutil.rmtree(self._staging, ignore_errors=True)

    def begin(self, folder: str) -> str:
        """Makes `folder` inside the staging folder, and returns its relative path."""
        if not self._staging.is_dir():  # Someone may have cleared it away to make room.
            self._fence.check()
            self._staging.mkdir()
            self._fence.check()
        self.abandon(folder)  # A failed save may not have been able to.
        (self._staging / folder).mkdir()
        return f"{self._staging.name}/{folder}"

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Opens a new file for writing, and syncs it to disk when the block ends."""
        if not self._made:
            # This node may remember that the folder was not there. `mkdir` makes it ask again.
            self._make()
        with (self.path / name).open("xb", buffering=1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def put(self, name: str, content: bytes) -> None:
        """Writes a file under another name, and renames it."""
        write_atomically(self.path / name, content)

    def commit(self, folder: str, manifest: bytes) -> None:
        """Writes the manifest, and renames the checkpoint out of the staging folder."""
        with self.create(f"{self._staging.name}/{folder}/{MANIFEST}") as file:
            file.write(manifest)
        fsync_path(self._staging / folder)
        # A successor removes the staging folder only once it has built its model.
        self._fence.check()
        (self._staging / folder).rename(self.path / folder)
        fsync_path(self.path)

    def abandon(self, folder: str) -> None:
        """Deletes an uncommitted checkpoint from the staging folder."""
        shutil.rmtree(self._staging / folder, ignore_errors=True)

    def remove(self, folder: str) -> None:
        """Renames `folder` into the staging folder, so that it vanishes at once, and deletes it."""
        moved = (self.path / folder).rename(self._staging / f"old{folder}")
        # NFS keeps files that someone has open; the next writer clears those away.
        shutil.rmtree(moved, ignore_errors=True)

    def rename(self, folder: str, new: str) -> None:
        """Renames `folder` to `new`, durably."""
        self._staging.stat()  # Fails if a successor has taken over.
        (self.path / folder).rename(self.path / new)
        fsync_path(self.path)
