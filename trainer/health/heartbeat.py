"""Detects hangs: how long a rank has made no progress, how long it may, and where it stands."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from trainer.data import waiting
from trainer.distributed import flight_recorder
from trainer.health.rank_status import START_TIMEOUT, RankStatus
from trainer.run.directory import flight_record_beside
from trainer.utils.clock import AwakeClock, RunningClock
from trainer.utils.garbage import uncollected
from trainer.utils.output import is_blocked
from trainer.utils.pass_counter import PassCounter

Phase = Literal["start", "step", "eval", "save"]
TICK = 0.2
_MIN_TIMEOUTS = {"start": 120.0, "step": 60.0, "eval": 60.0, "save": 600.0}
# A pass may take this many times as long as the longest so far, and a restart as the last start.
_MARGIN = 10
_START_MARGIN = 4
# What a script is allowed outside its loop, in seconds.
UNWATCHED = 1e9
_COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
# A rank whose innermost frame lies in these packages is taken to wait for other ranks.
_WAITING_PACKAGES = (
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/deepspeed/comm/",
)


class _Longest:
    """The longest duration within a phase. Those of its first two beats count only at first."""

    def __init__(self) -> None:
        self.first: dict[int, float] = {}
        self._later: float | None = None

    def note(self, beat: int, seconds: float) -> None:
        """Takes in a duration within the phase's `beat`-th beat."""
        if beat > 2:
            self._later = max(self._later or 0, seconds)
        else:
            self.first[beat] = max(self.first.get(beat, 0), seconds)

    def seconds(self, beat: int) -> float:
        """The longest that is known in the `beat`-th beat. The third has yet to show its own."""
        early = min(self.first.values(), default=0) if beat <= 3 or self._later is None else 0
        return max(early, self._later or 0)


class Heartbeat:
    """Counts a rank's signs of progress, and learns how long it may go without one.

    Those are the beats of its host, and within a step the passes that its device gets through.
    """

    def __init__(
        self,
        timeout: float | None = None,
        patience: float = 1.0,
        earlier: dict[str, float] | None = None,
    ) -> None:
        """Without a `timeout`, it is learnt. `patience` multiplies it.

        `earlier` has the `RankStatus.durations` of this node's earlier ranks.
        """
        self.timeout = timeout
        self.patience = patience
        self.step = 0
        self.phase = "start"
        self.pass_counter = PassCounter(torch.device("cpu"))
        self.unfit: dict[str, str] = {}
        self.earlier = earlier or {}
        self._beats = 0
        self._phase_beats: Counter[str] = Counter()
        self._unhurried = False
        self._callback = ""
        # Set where no supervisor compares the ranks.
        self.judges_alone = False
        # Of each phase: the longest time without progress, and the longest from beat to beat.
        self._longest_pass: dict[str, _Longest] = defaultdict(_Longest)
        self._longest_beat: dict[str, _Longest] = defaultdict(_Longest)
        self._clock = AwakeClock()
        # For all that measures this rank's time. `read` keeps it going.
        self.running = RunningClock()
        # The last progress that `read` saw: the counts of beats and passes, its time, its phase
        # with the number of that phase's beat, and when that beat came.
        self._seen = (-1, 0)
        self._seen_at = 0.0
        self._seen_in = ("start", 0)
        self._beat_at: float | None = None
        waiting.start_afresh()
        self._data_sign = waiting.last_sign()

    def beat(self, phase: Phase) -> None:
        """Records that a step, an evaluation's batch or a save begins."""
        self.phase = phase
        self._phase_beats[phase] += 1
        self._beats += 1

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        """For work that the passes and start-ups so far say nothing about, such as loading."""
        self._unhurried = True
        try:
            yield
        finally:
            self._beats += 1
            self._unhurried = False

    @contextlib.contextmanager
    def in_callback(self, name: str) -> Iterator[None]:
        """For the user's code between steps. Its time is neither limited by a pass's nor one."""
        if self._phase_beats["step"]:
            # Until the GPU is here, it is the step that a callback's `.item()` waits for.
            self.pass_counter.mark()
        self._callback = name
        self._beats += 1
        try:
            yield
        finally:
            self._beats += 1
            self._callback = ""

    def awaiting_callback(self, name: str) -> contextlib.AbstractContextManager[None]:
        """For the wait until all ranks have left a callback, which a supervisor sees by itself."""
        return self.in_callback(name) if self.judges_alone else contextlib.nullcontext()

    def beat_in_callback(self) -> None:
        """Records that a callback is getting on."""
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
        passes, device_is_busy = self.pass_counter.read()
        callback = "" if device_is_busy else self._callback
        # A host can go on filling the queue of a GPU that is stuck.
        if passes != self._seen[1] or (beats != self._seen[0] and not device_is_busy):
            self._note_progress(now, "callback" if callback else phase)
            self._seen = (beats, passes)
        if (sign := waiting.last_sign()) != self._data_sign:
            # No pass, so it teaches no limit. While this rank is not idle, no other has hung.
            self._data_sign = sign
            self._seen_at = now
        status = RankStatus(self.step, phase, beats, now - self._seen_at, unfit=self.unfit)
        status.callback = callback
        allowed = (
            self._allowed_callback(phase) if callback else self._allowed(phase, device_is_busy)
        )
        status.allowed = self.patience * allowed
        status.durations = self._durations()
        if status.idle > 2 * TICK:
            stacks = _stacks()
            # A new shape can call on `torch.compile` in any step, and in any thread.
            if any(file.endswith(_COMPILER_FILES) for one in stacks.values() for file, _ in one):
                status.allowed = max(status.allowed, self.patience * START_TIMEOUT)
            _locate(status, stacks[threading.main_thread().ident or 0])
        return status

    def _note_progress(self, now: float, phase: str) -> None:
        before, beat = self._seen_in
        if self._beat_at is not None:
            self._longest_pass[before].note(beat, now - self._seen_at - TICK)
            self._longest_beat[before].note(beat, now - self._beat_at - TICK)
        self._seen_at = now
        self._seen_in = (phase, self._phase_beats[phase])
        if self._beat_at is None or self._seen_in != (before, beat):
            self._beat_at = now

    def _durations(self) -> dict[str, float]:
        """What `RankStatus.durations` holds. A phase counts once it is past its first beat."""
        found = {
            phase: self._longest_pass[phase].seconds(self._phase_beats[phase])
            for phase in ("step", "eval")
            if self._phase_beats[phase] > 1
        }
        if "callback" in self._longest_pass:
            found["callback"] = self._longest_pass["callback"].seconds(0)
        if "step" in found:
            first_pass = self._longest_pass["step"].first.get(1, 0)
            found["start"] = self._longest_beat["start"].first.get(0, 0) + first_pass
        return found

    def _allowed(self, phase: str, device_is_busy: bool) -> float:
        """Returns the seconds without progress after which `phase` counts as hung."""
        fixed = self.timeout or 0
        beat = self._phase_beats[phase]
        if phase == "start" or (beat <= 2 and phase != "save"):
            return max(self._allowed_at_first(phase), fixed)
        if fixed and phase == "step":
            return fixed
        # A GPU that is still busy with the step also holds up whatever its host has gone on to.
        learnt = self._longest_pass["step"].seconds(self._phase_beats["step"]) * device_is_busy
        learnt = max(learnt, self._longest_pass[phase].seconds(beat))
        minimum = 0 if fixed and phase == "eval" else _MIN_TIMEOUTS[phase]
        return max(_MARGIN * learnt, fixed, minimum)

    def _allowed_callback(self, phase: str) -> float:
        """A callback may upload or benchmark now and then, which no earlier call has shown."""
        longest = max(self._longest_pass["callback"].seconds(0), self.earlier.get("callback", 0))
        is_early = self._phase_beats[phase] <= 2 and phase not in self.earlier
        unhurried = not self.timeout or phase == "start" or is_early
        return max(_MARGIN * longest, self.timeout or 0, START_TIMEOUT * unhurried)

    def _allowed_at_first(self, phase: str) -> float:
        """The limit for start-up and a phase's first beats, which a restart has from the last."""
        earlier = self.earlier
        # A resumed stream is read up to its position before the first pass.
        seeking = phase == "step" and not self._seen[1]
        is_start_up = not self._phase_beats["start"]  # And no rollback, or the run's end.
        if not {phase, "start"} <= earlier.keys() or self._unhurried or seeking or not is_start_up:
            return START_TIMEOUT
        limit = min(START_TIMEOUT, max(_MIN_TIMEOUTS["start"], _START_MARGIN * earlier["start"]))
        return limit if phase == "start" else max(limit, _MARGIN * earlier[phase])


class ScriptHeartbeat(Heartbeat):
    """The heartbeat of a script, which may do anything outside its loop and evaluate inside it."""

    is_watched = False
    _stack: list[tuple[str, int]] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For our own work outside the loop."""
        self.is_watched = True
        try:
            yield
        finally:
            self.is_watched = False

    def read(self) -> RankStatus:
        """A script that is seen at a new place within some module's `forward` is getting on."""
        if not (is_watched := self.is_watched):
            self._beats += 1
        elif self._clock() - self._seen_at > 2 * TICK:
            before, self._stack = self._stack, _stacks()[threading.main_thread().ident or 0]
            in_forward = any(file.endswith("/nn/modules/module.py") for file, _ in self._stack)
            self._beats += in_forward and self._stack != before
        status = super().read()
        status.allowed = status.allowed if is_watched else UNWATCHED
        return status


def _stacks() -> dict[int, list[tuple[str, int]]]:
    """The files and lines of each thread's frames, the innermost first."""
    # In Python 3.11 a collection can start within `f_back`, and let the other thread return from
    # the frame that is being read. The process then dies of SIGSEGV.
    with uncollected():
        return {
            thread: [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
            for thread, frame in sys._current_frames().items()
        }


def _locate(status: RankStatus, frames: list[tuple[str, int]]) -> None:
    """Fills in where the main thread stands, and whether it waits for other ranks."""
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

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # Python may shut down next, which a thread within torch does not survive.


def ending_on_a_hang(
    heartbeat: Heartbeat, stacks: Path | None = None
) -> contextlib.AbstractContextManager[None]:
    """Exits on a hang, where no supervisor would notice it. Stacks go to `stacks`, or stderr."""
    heartbeat.judges_alone = True

    def watch() -> None:
        status = heartbeat.read()
        # Only a supervisor could tell whether the rank that it waits for waits for a store.
        if status.idle > status.allowed + status.waiting * waiting.longest():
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
