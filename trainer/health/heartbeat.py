"""Detects hangs: how long a rank has made no progress, how long it may, and where it stands."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from trainer.distributed import flight_recorder
from trainer.run.directory import flight_record_beside
from trainer.utils.clock import AwakeClock, RunningClock
from trainer.utils.output import is_blocked

Phase = Literal["start", "step", "eval", "save"]
TICK = 0.2
# The timeout for start-up, and for a phase's first passes, which may compile.
_START_TIMEOUT = 1800.0
_MIN_TIMEOUTS = {"step": 60.0, "eval": 60.0, "save": 600.0}
# A pass may take this many times as long as the longest so far.
_MARGIN = 10
# A rank whose innermost frame lies in these packages is taken to wait for other ranks.
_WAITING_PACKAGES = (
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/deepspeed/comm/",
)


@dataclass
class RankStatus:
    """What a rank reports about its progress, from which a hang and its culprit are found."""

    step: int = 0
    phase: str = "start"
    beats: int = 0
    # Seconds since the last beat, and how many may pass before that is a hang.
    idle: float = 0.0
    allowed: float = _START_TIMEOUT
    # On rank 0: the ranks whose nodes had better be replaced, with the reasons.
    unfit: dict[str, str] = field(default_factory=dict)
    # The rest is filled in once a rank has stood still for a moment.
    place: str = ""
    waiting: bool = True
    in_users_code: bool = False
    # How many collectives it has started in each of its groups.
    collectives: dict[str, int] = field(default_factory=dict)
    # Whether its GPU has collectives still to complete, and whether it is inside one of them.
    gpu_behind: bool = False
    in_collective: bool = False
    # Whether its standard output is a pipe that is full.
    output_unread: bool = False


class Heartbeat:
    """Counts a rank's signs of progress, and learns how long it may go without one."""

    def __init__(self, timeout: float | None = None, patience: float = 1.0) -> None:
        """Without a `timeout`, it is learnt. `patience` multiplies it."""
        self.timeout = timeout
        self.patience = patience
        self.step = 0
        self.phase = "start"
        self._beats = 0
        self.unfit: dict[str, str] = {}
        self._passes: Counter[str] = Counter()
        # Of each phase: its longest pass, and until that is known the shorter of the first two.
        self._longest: dict[str, float] = {}
        self._early: dict[str, float] = {}
        self._clock = AwakeClock()
        # For all that measures this rank's time. `read` keeps it going.
        self.running = RunningClock()
        # What `read` last saw: the count of beats, when it changed, and the phase with its passes.
        self._seen = -1
        self._seen_at = 0.0
        self._seen_in = ("start", 0)

    def beat(self, phase: Phase) -> None:
        """Records that a pass of `phase` begins."""
        self.phase = phase
        self._passes[phase] += 1
        self._beats += 1

    def rest(self, seconds: float, cut_short: Callable[[], bool]) -> None:
        """Sleeps for `seconds` or until `cut_short()`, and keeps beating so as not to look hung."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not cut_short():
            self._beats += 1
            time.sleep(min(left, TICK))

    def beat_if_starting(self) -> None:
        """Records progress during start-up, and does nothing in any other phase."""
        if self.phase == "start":
            self._beats += 1

    def beat_if_saving(self) -> None:
        """Records the progress of a save, but only while training waits in the phase `save`."""
        if self.phase == "save":
            self._beats += 1

    def read(self) -> RankStatus:
        """Returns the rank's status, and times its passes.

        One other thread has to call it each `TICK`, which keeps all clocks out of the step.
        """
        self.running()
        now = self._clock()
        beats = self._beats
        phase = self.phase
        if beats != self._seen:
            before, passes = self._seen_in
            took = now - self._seen_at - TICK
            if passes > 2:
                self._longest[before] = max(self._longest.get(before, 0), took)
            elif passes:
                self._early[before] = min(self._early.get(before, took), took)
            self._seen = beats
            self._seen_at = now
            self._seen_in = (phase, self._passes[phase])
        status = RankStatus(
            self.step, phase, beats, now - self._seen_at, self._allowed(phase), self.unfit
        )
        if status.idle > 2 * TICK:
            _locate(status)
        return status

    def _allowed(self, phase: str) -> float:
        """Returns the seconds without a beat after which `phase` counts as hung."""
        learnt = _MARGIN * self._longest.get(phase, self._early.get(phase, 0))
        fixed = self.timeout or 0
        if phase == "start" or (self._passes[phase] <= 2 and phase != "save"):
            return self.patience * max(_START_TIMEOUT, fixed)
        if fixed and phase == "step":
            return self.patience * fixed
        minimum = 0 if fixed and phase == "eval" else _MIN_TIMEOUTS[phase]
        return self.patience * max(learnt, fixed, minimum)


def _locate(status: RankStatus) -> None:
    """Fills in where the main thread stands, and whether it waits for other ranks."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
    innermost_file, _ = frames[0]
    # A GPU's queue can block the host in any call, so there its stack shows nothing.
    status.waiting = torch.cuda.is_initialized() or any(
        package in innermost_file for package in _WAITING_PACKAGES
    )
    file, line = next(((file, line) for file, line in frames if "/torch/" not in file), frames[0])
    status.place = f"{file}:{line}"
    status.in_users_code = not file.startswith(str(Path(__file__).parents[1]))
    status.output_unread = is_blocked(sys.stdout)
    if status.idle > status.allowed / 2:  # A long step on a GPU should not pay for this.
        status.collectives, status.gpu_behind, status.in_collective = flight_recorder.progress()


@contextlib.contextmanager
def each_tick(function: Callable[[], object]) -> Iterator[None]:
    """Calls `function` each `TICK` from another thread, for the length of the block."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(TICK):
            function()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def ending_on_a_hang(
    heartbeat: Heartbeat, stacks: Path | None = None
) -> contextlib.AbstractContextManager[None]:
    """Exits on a hang, where no supervisor would notice it. Stacks go to `stacks`, or stderr."""

    def watch() -> None:
        status = heartbeat.read()
        if status.idle > status.allowed:
            with contextlib.suppress(Exception):
                _dump_stacks(stacks)
            rank = dist.get_rank() if dist.is_initialized() else 0
            line = (
                f"pitstop: rank {rank} has hung for {status.idle:.0f} s after step "
                f"{status.step}, at {status.place}; see {stacks or 'the stacks above'}\n"
            )
            if not is_blocked(sys.stderr):
                os.write(2, line.encode())
            os._exit(1)

    return each_tick(watch)


def _dump_stacks(path: Path | None) -> None:
    if not path:
        faulthandler.dump_traceback(2)
        return
    with path.open("w") as file:
        faulthandler.dump_traceback(file)
    flight_recorder.dump_flight_record(flight_record_beside(path))
