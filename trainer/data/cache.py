"""Caches preprocessed data, which is built once, in parts, by whichever processes want it.

A part appears by a rename, so it is whole or absent. A lease only avoids duplicate work. A part
that does not match its checksums is built again.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.data import checksums
from trainer.data.progress import ProgressBar
from trainer.run.lease import Lease, LeaseWatcher
from trainer.utils.errors import InputError, Unavailable
from trainer.utils.files import fsync_path, require_writable, write_atomically
from trainer.utils.mounts import require_renames

_SUMMARY = "part.json"
_LEASE_TIMEOUT = 30.0
# Change it along with anything that is cached, so that earlier entries are passed over.
_SALT = 3
# Parts of so many bytes in all are verified at each start, and larger ones as they are read.
_VERIFIED_AT_ONCE = 1 << 25

# A folder in the cache, with its summary.
Part = tuple[Path, dict[str, Any]]
# Fills a folder with the part of this number, advances the progress bar, and returns a summary.
Writer = Callable[[int, Path, ProgressBar], dict[str, Any]]


def entry(configured: str | None, kind: str, key: Any) -> Path:
    """The path of the cache entry for `key`."""
    return _root(configured) / f"{kind}-{_digest([_SALT, key])[:24]}"


def _root(configured: str | None) -> Path:
    if place := configured or os.environ.get("PITSTOP_CACHE"):
        return Path(place).expanduser().absolute()
    with contextlib.suppress(InputError, RuntimeError):
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pitstop")
        require_writable("data.cache", default)
        return default
    # A container's user often has no home.
    if fallback := private_folder():
        return fallback
    raise InputError("there is no folder for the cache; set data.cache or PITSTOP_CACHE")


def private_folder() -> Path | None:
    """This user's folder among the temporary files, unless another user has taken its name."""
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"pitstop-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
    return None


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
) -> list[Part]:
    """Builds the `parts` that are missing or damaged, and returns each with its summary.

    Processes that call it at the same time share the work. `sizes` are the parts' amounts of work,
    for the progress bar.
    """
    first = int(os.environ.get("RANK", 0)) % len(parts)
    small = _VERIFIED_AT_ONCE // len(parts)
    summaries = [_ready(part, small, beat) for part in parts]
    missing = [n for n in (*range(first, len(parts)), *range(first)) if not summaries[n]]
    if missing:
        require_renames("data.cache", parts[0].parent)
    watches: dict[int, LeaseWatcher] = {}
    pause = 0.02
    try:
        with ProgressBar(title, sum(sizes[number] for number in missing), beat) as progress:
            while missing:
                for number in list(missing):
                    on_progress = progress.section()
                    summaries[number] = _ready(parts[number], small, beat) or _try_build(
                        number, parts, watches, write, progress
                    )
                    if summaries[number]:
                        missing.remove(number)
                        on_progress(sizes[number])
                if missing:
                    progress.advance(0)
                    pause = min(1.2 * pause, 2)
                    time.sleep(pause)
    except OSError as error:
        raise Unavailable(
            f"cannot write the cache in {parts[0].parent}: {error.strerror}; set data.cache"
        ) from None
    return list(zip(parts, summaries, strict=True))


def _try_build(
    number: int,
    parts: list[Path],
    watches: dict[int, LeaseWatcher],
    write: Writer,
    progress: ProgressBar,
) -> dict[str, Any]:
    """Verifies or builds one part, and returns its summary, which is empty if another is at it."""
    part = parts[number]
    lease_folder = part.parent / "leases" / part.name
    if number not in watches:
        lease_folder.mkdir(parents=True, exist_ok=True)
        watches[number] = LeaseWatcher(lease_folder, _LEASE_TIMEOUT)
    if watches[number].alive() is not False or not (lease := Lease.claim(watches[number])):
        return {}
    draft = lease_folder / f"draft-{secrets.token_hex(8)}"
    beat = functools.partial(progress.advance, 0)
    try:
        # Unlike a look-up, a listing gets past what an NFS client remembers to be absent.
        if part.name in [entry.name for entry in part.parent.iterdir()]:
            if summary := _ready(part, math.inf, beat):
                return summary
            part.rename(f"{draft}-damaged")
            _warn(f"the cache is damaged in {part}, so that part is made again")
        for abandoned in lease_folder.glob("draft-*"):
            # Renamed first, or a suspended writer that wakes could commit half of it.
            with contextlib.suppress(OSError):
                shutil.rmtree(abandoned.rename(f"{abandoned}x"))
        draft.mkdir()
        summary = _seal(draft, write(number, draft, progress), beat)
        try:
            draft.rename(part)
        except OSError:
            if not part.exists():
                raise
            return {}
        return summary
    except FileNotFoundError:
        if draft.exists():
            raise
        del watches[number]  # Another has taken over, or the cache has been purged.
        return {}
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lease.release()


def _warn(line: str) -> None:
    with contextlib.suppress(OSError):
        print(f"warning: {line}", file=sys.stderr, flush=True)


def _seal(draft: Path, summary: dict[str, Any], beat: Callable[[], None]) -> dict[str, Any]:
    """Adds the checksums and then the summary to a part's files, and returns that as stored."""
    names = [file.name for file in draft.iterdir() if file.is_file()]
    sums, summary["sums"] = checksums.compute(draft, names, beat)
    (draft / checksums.FILE).write_bytes(sums)
    summary["bytes"] = {file.name: file.stat().st_size for file in draft.iterdir()}
    summary = json.loads(json.dumps(summary))
    (draft / _SUMMARY).write_text(json.dumps([_digest(summary), summary]))
    for path in (*draft.iterdir(), draft):
        fsync_path(path)
    return summary


def _ready(part: Path, small: float, beat: Callable[[], None]) -> dict[str, Any]:
    """The summary of a part that can be used as it is, or else an empty one.

    Up to `small` bytes it is verified. A larger part with a file that is newer than its summary is
    left to the holder of its lease, unless the cache cannot be written.
    """
    with contextlib.suppress(OSError, TypeError, ValueError):
        digest, summary = try_read_json(part / _SUMMARY)
        if digest != _digest(summary):
            return {}
        found = {name: (part / name).stat() for name in summary["bytes"]}
        if {name: status.st_size for name, status in found.items()} != summary["bytes"]:
            return {}
        newest = max(status.st_mtime_ns for status in found.values())
        is_suspect = newest > (part / _SUMMARY).stat().st_mtime_ns
        if sum(summary["bytes"].values()) > small:
            if not is_suspect:
                return summary
            if os.access(part.parent, os.W_OK):
                return {}
        stored = (part / checksums.FILE).read_bytes(), summary["sums"]
        if checksums.compute(part, list(summary["sums"]), beat) == stored:
            if is_suspect:
                with contextlib.suppress(OSError):
                    os.utime(part / _SUMMARY)
            return summary
    return {}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
