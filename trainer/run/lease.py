"""A lease that gives a folder one writer, by exclusive file creation and no lock or common clock.

The holder is whoever created the highest `lease.N` in the folder. It keeps changing that file as a
heartbeat, and others time those changes on their own clocks.
"""

import contextlib
import json
import re
import secrets
import socket
import threading
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from trainer.run.records import known_fields
from trainer.utils.clock import AwakeClock
from trainer.utils.errors import FatalError, InputError

_BEAT_DIGITS = 12
# For how many beats a lease whose file is gone may come back.
_GRACE_BEATS = 3
# The index of `starttime` among the fields of /proc/PID/stat that follow the process's name.
_START_TIME_FIELD = 19


class Superseded(FatalError):
    """Another launch holds the run now."""


class CannotClaim(FatalError):
    """The lease's file cannot be written."""


@dataclass(frozen=True)
class Holder:
    """The process that holds a lease, as its `lease.N` file describes it."""

    number: int
    token: str = ""
    host: str = "an unknown host"
    pid: int = 0
    # The boot and PID namespace in which `pid` is valid, and when that process began.
    pid_space: str = ""
    started: float = 0.0
    # Seconds of silence after which it may be replaced.
    timeout: float = 0.0
    # Where the other nodes of its run reach it.
    endpoint: str | None = None
    # The digest of the config and the code that those nodes share.
    config: str = ""
    # A counter that the holder's heartbeat keeps raising.
    beat: str = ""

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def beat_seconds(self) -> float:
        """The time between two heartbeats."""
        return min(1.0, self.timeout / 10)

    def known_dead(self) -> bool:
        """Whether the process has certainly ended, which only its own PID namespace can tell."""
        if not self.pid_space or self.pid_space != _pid_space():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or _started(process) != self.started
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def current_holder(folder: Path) -> Holder | None:
    """Reads who holds the lease on `folder`, alive or not. It is None if nobody does."""
    numbers = _numbers(folder)
    return _read(folder, numbers[-1]) if numbers else None


def _read(folder: Path, number: int) -> Holder:
    try:
        fields = json.loads(_file(folder, number).read_bytes())
        return Holder(**known_fields(Holder, fields))
    except (OSError, ValueError, AttributeError, TypeError):  # Just made, or just given up.
        return Holder(number)


class LeaseWatcher:
    """Watches a lease's heartbeat over repeated calls, to tell whether its holder is alive."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder = folder
        self.timeout = timeout
        self._clock = AwakeClock()
        self.holder = current_holder(folder)
        self._changed_at = self._clock()

    def alive(self) -> bool | None:
        """Whether the holder is alive, or None while it is too early to say."""
        before = self.holder
        self.holder = current_holder(self.folder)
        if not self.holder or self.holder.known_dead():
            return False
        if self.holder != before:
            self._changed_at = self._clock()
            return bool(self.holder.token) or None
        return False if self.seconds_left < 0 else None

    @property
    def seconds_left(self) -> float:
        """How much longer the holder may stay silent before it counts as dead."""
        timeout = (self.holder and self.holder.timeout) or self.timeout
        return timeout - (self._clock() - self._changed_at)

    def wait(self) -> bool:
        """Blocks until it is known whether the holder is alive, and returns that."""
        while (alive := self.alive()) is None:
            time.sleep(0.05)
        return alive


def looks_alive(folder: Path) -> bool:
    """Guesses quickly whether the lease's holder is alive, for display only.

    It goes by the file's time, and waits for a heartbeat only if that time is old.
    """
    watch = LeaseWatcher(folder, 0)
    if not watch.holder or watch.holder.known_dead():
        return False
    with contextlib.suppress(OSError):
        if abs(time.time() - _file(folder, watch.holder.number).stat().st_mtime) < 3:
            return True
    time.sleep(1.5)
    return bool(watch.alive())


@dataclass
class Fence:
    """Lets any process of a launch check that it still has the lease, before a shared write."""

    folder: Path
    holder: Holder
    _passed_at: float = -float("inf")

    def check(self) -> None:
        """Raises `Superseded` if the launch no longer holds the lease."""
        deadline = time.monotonic() + _GRACE_BEATS * self.holder.beat_seconds
        current = current_holder(self.folder)
        # The file may be half written, or deleted and about to be put back.
        while not (current and current.token) and time.monotonic() < deadline:
            time.sleep(0.02)
            current = current_holder(self.folder)
        if not self.is_held_by(current):
            raise Superseded(self._what_happened(current))
        self._passed_at = time.monotonic()

    def is_held_by(self, current: Holder | None) -> bool:
        """Whether `current` is this lease. Of a file that cannot be read, the number counts."""
        ours = ("", self.holder.token)
        return bool(current and current.number == self.holder.number and current.token in ours)

    def _what_happened(self, current: Holder | None) -> str:
        if current:
            return f"{self.folder} was taken over by {current}"
        if not _names(self.folder):
            return str(moved(self.folder))
        return f"{self.folder} was taken over by a launch that has ended"

    def check_if_due(self) -> None:
        """Calls `check` if a quarter of the timeout has gone by since it last passed.

        That is enough, because nobody can take over in less than the timeout, and a process that
        was suspended is due as soon as it wakes.
        """
        if time.monotonic() - self._passed_at > self.holder.timeout / 4:
            self.check()


class Lease:
    """A held lease, which a thread keeps alive.

    Releasing it leaves no trace, so a refused launch changes nothing.
    """

    def __init__(
        self, folder: Path, holder: Holder, new_folders: list[Path], replaced: Holder | None
    ):
        self.fence = Fence(folder, holder)
        self.replaced = replaced
        self._new_folders = new_folders
        self._path = _file(folder, holder.number)
        self._written_at = time.monotonic()
        self._writing = threading.Lock()
        self._released = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    @classmethod
    def claim(
        cls, watch: LeaseWatcher, endpoint: str | None = None, config: str = ""
    ) -> "Lease | None":
        """Takes over from the holder that `watch` has found dead. None if another is quicker."""
        folder = watch.folder
        process = psutil.Process()
        number = watch.holder.number + 1 if watch.holder else 1
        holder = Holder(
            number=number,
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            pid=process.pid,
            pid_space=_pid_space(),
            started=_started(process),
            timeout=watch.timeout,
            endpoint=endpoint,
            config=config,
        )
        new_folders = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _file(folder, number).open("xb") as file:
                # This process may have been frozen, and the holder have come back meanwhile.
                revived = watch.holder and _read(folder, number - 1) != watch.holder
                if not revived:
                    file.write(_encoded(holder, 0))
        except FileExistsError:
            return None
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not new_folders and not folder.is_dir():
                return None  # The last holder has just taken its empty folder with it.
            with contextlib.suppress(OSError):
                _file(folder, number).unlink()
            raise CannotClaim(f"cannot write to {folder}: {error.strerror}") from None
        *older, highest = _numbers(folder) or [0]
        if revived or highest != number:
            _file(folder, number).unlink(missing_ok=True)
            return None
        for stale in older:
            _file(folder, stale).unlink(missing_ok=True)
        return cls(folder, holder, new_folders, watch.holder)

    @classmethod
    def take(cls, folder: Path, timeout: float) -> "Lease":
        """Acquires the lease on `folder`, or raises `InputError` if a live process holds it."""
        watch = LeaseWatcher(folder, timeout)
        while not watch.wait():
            if lease := cls.claim(watch):
                return lease
        raise held_by(watch)

    def release(self) -> None:
        """Stops the heartbeat and removes the lease, and any empty folders made for it."""
        self._released.set()
        with self._writing, contextlib.suppress(OSError):
            if self.fence.is_held_by(current_holder(self.fence.folder)):
                self._path.unlink()
                for folder in self._new_folders:
                    folder.rmdir()

    def _beat(self) -> None:
        holder = self.fence.holder
        count = 0
        while not self._released.wait(holder.beat_seconds):
            count += 1
            with self._writing, contextlib.suppress(OSError):
                if not self._released.is_set():
                    self._write(_encoded(holder, count))

    def _write(self, content: bytes) -> None:
        began = time.monotonic()
        try:
            # In place: that needs no free space, and cannot bring a successor's deletion back.
            with self._path.open("r+b") as file:
                if self.fence.holder.token.encode() in file.read():
                    file.seek(0)
                    file.write(content)
                    self._written_at = began
        except FileNotFoundError:
            self._put_back(content)

    def _put_back(self, content: bytes) -> None:
        """Makes a deleted file again, unless there was time for another holder to come and go."""
        folder = self.fence.folder
        deadline = self._written_at + _GRACE_BEATS * self.fence.holder.beat_seconds
        if time.monotonic() > deadline or not _names(folder) or _numbers(folder):
            return
        file = self._path.open("xb")
        with contextlib.suppress(OSError), file:
            if time.monotonic() < deadline:  # This process may have been frozen just now.
                file.write(content)
                file.flush()
                return
        self._path.unlink()


def moved(folder: Path) -> Superseded:
    """The error for a live run whose folder is gone."""
    return Superseded(
        f"{folder} has been moved or deleted while the run was live; "
        "if it was moved, train again with its new path as run.dir"
    )


def held_by(watch: LeaseWatcher) -> InputError:
    """The error that tells the user who is using the watched folder."""
    return InputError(
        f"{watch.folder} is in use by {watch.holder}; "
        "end that with pitstop stop, or choose another run.dir"
    )


def _encoded(holder: Holder, beat: int) -> bytes:
    return json.dumps(asdict(replace(holder, beat=str(beat).zfill(_BEAT_DIGITS)))).encode()


def _file(folder: Path, number: int) -> Path:
    return folder / f"lease.{number}"


def _names(folder: Path) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [entry.name for entry in folder.iterdir()]
    return []


def _numbers(folder: Path) -> list[int]:
    return sorted(
        int(m[1]) for name in _names(folder) if (m := re.fullmatch(r"lease\.(\d+)", name))
    )


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""


def _started(process: psutil.Process) -> float:
    """The process's start time since boot, which setting the clock does not change."""
    with contextlib.suppress(OSError):
        _, _, after_name = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")
        return float(after_name.split()[_START_TIME_FIELD])
    return 0.0
