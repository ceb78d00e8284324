"""Decides when to take a snapshot, and rescues a replica after a failure."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.checkpoint import cadence
from trainer.checkpoint.saver import Staged
from trainer.checkpoint.snapshots import budget
from trainer.checkpoint.snapshots.slots import Name, SnapshotInfo
from trainer.checkpoint.snapshots.taking import Snapshots
from trainer.checkpoint.staging import FlatState
from trainer.distributed import host_memory
from trainer.run.records import Row
from trainer.strategies import Replica
from trainer.training.course import Course
from trainer.training.supervision import Supervision

_FIRST_SNAPSHOT_SECONDS = 0.5
# The cost of a snapshot is the least of so many, since a suspension or a busy moment inflates one.
_MEASUREMENTS = 3


class OwedSave(NamedTuple):
    """The save of a step for which no later step can stand in, until it is committed."""

    step: int
    scores: Row
    # Whether it matters only for as long as the step is among the best.
    only_as_best: bool


class Snapshotter:
    """Times this rank's snapshots, so that they take a fixed share of training."""

    def __init__(
        self, course: Course, supervision: Supervision, gib: float | None, resumed: Name | None
    ) -> None:
        """`gib` is `launch.snapshot_gib`, and `resumed` the snapshot that the state came from."""
        self.course = course
        self.state = course.state
        self.supervision = supervision
        self.gib = gib
        self.clock = supervision.heartbeat.running
        self.snapshots = None
        if supervision.memory.descriptors:
            self.snapshots = Snapshots(supervision.memory, course.world, gib, resumed)
        # No later state may be kept meanwhile, or a restart would resume past that step.
        self.owed: OwedSave | None = None
        # Returns the training time since the last checkpoint.
        self.unsaved_seconds: Callable[[], float] = lambda: 0.0
        # What the latest snapshots took from training, and how long their copies ran.
        self._measured: deque[tuple[float, float]] = deque(maxlen=_MEASUREMENTS)
        self._stall: float | None = None
        self._may_publish = False
        self._shortage = ""
        # Where failures leave a replica, more snapshots would save no work.
        self._failures_lose_work = not (resumed and resumed.is_replica)

    def begin(self) -> None:
        """Resets the timer, as training starts from the present state or after a rollback."""
        self.owed = None
        self._start_progress = replace(self.state.progress)
        self._taken_at = self.clock()
        self._measured.clear()
        self._stall = None

    @property
    def pinning_failed(self) -> bool:
        """Whether CUDA refused to pin the memory of a snapshot."""
        return bool(self.snapshots and self.snapshots.pinning_failed)

    @property
    def copy_failed(self) -> bool:
        """Whether the last snapshot could not be sent to another node."""
        return bool(self.snapshots and self.snapshots.copy_error)

    @property
    def busy(self) -> bool:
        """Whether this rank's work behind the step is still running."""
        return bool(self.snapshots and self.snapshots.busy)

    def pinnable_bytes(self) -> float:
        """The bytes that a save may pin for a copy of its own: this rank's part of the budget."""
        world = self.state.world
        if world.device.type != "cuda":
            return 0
        # A budget of 0 turns off only the snapshots; saves then get the default budget.
        return budget.budget(self.gib or None, host_memory.free()) / world.local_size

    def is_due(self, between_failures: float | None, seconds_to_save: float) -> bool:
        """Whether this rank is ready for a snapshot. One is taken when all ranks are."""
        snapshots = self.snapshots
        if not snapshots or not snapshots.copies or snapshots.busy:
            return False
        if self._stall is not None:
            # A GPU trains on while its host's cores do the copying.
            shared_cores = snapshots.effort.cpu if self.state.world.device.type == "cpu" else 0
            self._measured.append((self._stall + shared_cores, snapshots.effort.duration))
            self._stall = None
        interval = _FIRST_SNAPSHOT_SECONDS
        if self._measured:
            cost, duration = map(min, zip(*self._measured, strict=True))
            if seconds_to_save < 2 * duration:  # The save would have to wait for the copy.
                return False
            between_failures = between_failures if self._failures_lose_work else None
            interval = cadence.snapshot_interval(cost, duration, between_failures)
        return self.clock() - self._taken_at >= interval

    def take(self) -> None:
        """Takes a snapshot. All ranks call it together, and none may be busy with the last."""
        course = self.course
        course.settle()
        if not self.snapshots or course.progress.streak:
            return
        self.supervision.heartbeat.beat("save")
        start = time.thread_time()
        course.compare_replicas()
        state = self.state.collect()
        collect_seconds = time.thread_time() - start
        if staged := self.stage(state, patient=self.state.world.device.type == "cuda"):
            self.publish()
            self._stall = collect_seconds + staged.stall

    def stage(self, state: dict[str, Any], patient: bool = False) -> Staged | None:
        """Copies `state` into a slot, if there is room. It stays there until the next call.

        If `patient`, it leaves a slot that has yet to be pinned for that next call. All ranks call
        it together.
        """
        if not (snapshots := self.snapshots):
            return None
        snapshots.wait()
        flat = FlatState(state)
        has_room = snapshots.prepare(flat, in_background=patient)
        self._report_shortage(snapshots)
        if not has_room:
            return None
        start = self.clock()
        buffer = snapshots.fill(flat, self._info())
        self._may_publish = not self.course.progress.streak
        return Staged(buffer, self.clock() - start)

    def publish(self) -> None:
        """Makes a snapshot of what has been staged, unless it is one already."""
        if self.snapshots and self._may_publish:
            self.snapshots.publish()
            self._taken_at = self.clock()

    def publish_and_wait(self) -> None:
        """Returns once the staged state is a snapshot on all nodes. All ranks call it together."""
        if self.snapshots:
            self.publish()
            self.snapshots.wait()
            self.state.world.barrier()

    def _report_shortage(self, snapshots: Snapshots) -> None:
        """Says what the run does without for lack of memory, whenever that changes."""
        reporter = self.course.reporter
        shortage = ""
        if not snapshots.copies:
            shortage = "snapshots are off, so a failure will go back to a checkpoint"
        elif snapshots.lacks_room_for_copies:
            shortage = (
                "snapshots get no copy on another node, so the loss of a node will go back to a "
                "checkpoint"
            )
        if shortage == self._shortage:
            return
        self._shortage = shortage
        if not shortage:
            reporter.say("snapshots have all the memory that they need again")
            return
        if not snapshots.copies:
            reporter.event("snapshots_off", budget_gib=snapshots.budget / 2**30)
        needed = (budget.WITH_COPIES if snapshots.copies else budget.OWN) * snapshots.shard_bytes
        source = "the job can spare" if self.gib is None else "launch.snapshot_gib allows"
        reporter.say(
            f"{shortage}: they need {needed / 2**30:.3g} GiB of a node's memory, and {source} "
            f"{snapshots.budget / 2**30:.3g}"
        )

    def _info(self) -> SnapshotInfo:
        info = self.state.info
        return SnapshotInfo(
            self.state.saved_progress(),
            self.course.attempt.number,
            info.fingerprint,
            self.unsaved_seconds(),
            info.labels,
            ranks=self.state.world.size,
            owed=self.owed.scores if self.owed else None,
        )

    def rescue(self, replica: Replica | None, distance: Callable[[int, int], int]) -> None:
        """After a failure, keeps this rank's replica as a snapshot, if it is complete.

        It is called from any thread, while the training thread may be anywhere in a step.
        `distance` says how far the data advances between two steps.
        """
        if not replica or not self.snapshots or not replica.result.grad_norm.isfinite():
            return
        start = self._start_progress
        info = self._info()
        step = info.progress.step
        if start.samples + distance(start.step, step) < replica.samples:
            step += 1  # The loop had not yet counted it.
        progress = replace(info.progress, step=step, samples=replica.samples)
        info = replace(info, progress=progress, result=replica.result.numbers())
        places = self.state.stream_state.collect_alone()
        if not (owed := self.owed) or step <= owed.step:
            self.snapshots.rescue(FlatState(replica.state | places), info)
