"""Caches preprocessed data, which is built once, in parts, by whichever processes want it.

A part appears by a rename, so it is whole or absent. A lease only avoids duplicate work.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.data.progress import ProgressBar
from trainer.run.lease import Lease, LeaseWatcher
from trainer.utils.errors import InputError, Unavailable
from trainer.utils.files import fsync_path, require_writable, write_atomically
from trainer.utils.mounts import require_renames

_SUMMARY = "part.json"
_LEASE_TIMEOUT = 30.0
# Change it along with anything that is cached, so that earlier entries are passed over.
_SALT = 2

# Fills a folder with the part of this number, advances the progress bar, and returns a summary.
Writer = Callable[[int, Path, ProgressBar], dict[str, Any]]


def entry(configured: str | None, kind: str, key: Any) -> Path:
    """The path of the cache entry for `key`."""
    digest = hashlib.sha256(json.dumps([_SALT, key]).encode()).hexdigest()
    return _root(configured) / f"{kind}-{digest[:24]}"


def _root(configured: str | None) -> Path:
    if place := configured or os.environ.get("PITSTOP_CACHE"):
        return Path(place).expanduser().absolute()
    with contextlib.suppress(InputError, RuntimeError):
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pitstop")
        require_writable("data.cache", default)
        return default
    # A container's user often has no home.
    fallback = Path(tempfile.gettempdir(), f"pitstop-{os.getuid()}")
    with contextlib.suppress(OSError):
        fallback.mkdir(0o700, exist_ok=True)
        if fallback.lstat().st_uid == os.getuid():
            return fallback
    raise InputError("there is no folder for the cache; set data.cache or PITSTOP_CACHE")


def try_read_json(file: Path) -> Any:
    """Reads a JSON file, or returns None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    return None


def try_write_json(file: Path, value: Any) -> None:
    """Writes a JSON file atomically. A failure is no error, as the value can be computed again."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(value))


def build(
    parts: list[Path], sizes: list[int], write: Writer, title: str, beat: Callable[[], None]
) -> list[tuple[Path, dict[str, Any]]]:
    """Builds the missing `parts`, and returns each part's folder with its summary.

    Processes that call it at the same time share the work. `sizes` are the parts' amounts of work,
    for the progress bar.
    """
    first = int(os.environ.get("RANK", 0)) % len(parts)
    missing = [n for n in (*range(first, len(parts)), *range(first)) if not parts[n].exists()]
    if missing:
        require_renames("data.cache", parts[0].parent)
    watches: dict[int, LeaseWatcher] = {}
    pause = 0.02
    try:
        with ProgressBar(title, sum(sizes[number] for number in missing), beat) as progress:
            while missing:
                for number in list(missing):
                    done = progress.done
                    exists = parts[number].exists()
                    if exists or _try_build(number, parts, watches, write, progress):
                        missing.remove(number)
                        progress.advance(done + sizes[number] - progress.done)
                if missing:
                    progress.advance(0)
                    pause = min(1.2 * pause, 2)
                    time.sleep(pause)
    except OSError as error:
        raise Unavailable(
            f"cannot write the cache in {parts[0].parent}: {error.strerror}; set data.cache"
        ) from None
    return [(part, _summary(part)) for part in parts]


def _try_build(
    number: int,
    parts: list[Path],
    watches: dict[int, LeaseWatcher],
    write: Writer,
    progress: ProgressBar,
) -> bool:
    """Builds one part, unless another process is at it, and returns whether it now exists."""
    part = parts[number]
    lease_folder = part.parent / "leases" / part.name
    if number not in watches:
        lease_folder.mkdir(parents=True, exist_ok=True)
        watches[number] = LeaseWatcher(lease_folder, _LEASE_TIMEOUT)
    if watches[number].alive() is not False or not (lease := Lease.claim(watches[number])):
        return False
    draft = lease_folder / f"draft-{secrets.token_hex(8)}"
    try:
        for abandoned in lease_folder.glob("draft-*"):
            # Renamed first, or a suspended writer that wakes could commit half of it.
            with contextlib.suppress(OSError):
                shutil.rmtree(abandoned.rename(f"{abandoned}x"))
        # Unlike a look-up, a listing gets past what an NFS client remembers to be absent.
        if part.name not in [entry.name for entry in part.parent.iterdir()]:
            draft.mkdir()
            summary = write(number, draft, progress)
            summary["bytes"] = {file.name: file.stat().st_size for file in draft.iterdir()}
            (draft / _SUMMARY).write_text(json.dumps(summary))
            for path in (*draft.iterdir(), draft):
                fsync_path(path)
            draft.rename(part)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not draft.exists():  # Another has taken over.
            return False
        if not part.exists():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lease.release()
    return True


def _summary(part: Path) -> dict[str, Any]:
    summary = try_read_json(part / _SUMMARY)
    with contextlib.suppress(OSError, TypeError, KeyError):
        if all((part / name).stat().st_size == size for name, size in summary["bytes"].items()):
            return summary
    raise InputError(f"the cache is damaged in {part}; delete that folder, and it is made again")
