"""Decides when to take a snapshot, and rescues a replica after a failure."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.checkpoint import cadence
from trainer.checkpoint.snapshots.slots import Name, SnapshotInfo
from trainer.checkpoint.snapshots.taking import Snapshots
from trainer.checkpoint.staging import FlatState
from trainer.distributed import devices
from trainer.training.supervision import Supervision
from trainer.training.trainer import Trainer

_FIRST_SNAPSHOT_SECONDS = 0.5
# The cost of a snapshot is the least of so many, since a suspension or a busy moment inflates one.
_MEASUREMENTS = 3
_NO_COPIES = (
    "another node's snapshots do not fit launch.snapshot_gib beside this one's, so the loss of a "
    "node will go back to a checkpoint"
)


class Snapshotter:
    """Times this rank's snapshots, so that they take a fixed share of training."""

    def __init__(
        self, trainer: Trainer, supervision: Supervision, gib: float | None, resumed: Name | None
    ) -> None:
        """`gib` is `launch.snapshot_gib`, and `resumed` the snapshot that the state came from."""
        self.trainer = trainer
        self.state = trainer.state
        self.supervision = supervision
        self.gib = gib
        self.clock = supervision.heartbeat.running
        self.snapshots = None
        if supervision.memory.descriptors:
            self.snapshots = Snapshots(supervision.memory, trainer.world, _budget(gib), resumed)
        # Returns the training time since the last checkpoint.
        self.unsaved_seconds: Callable[[], float] = lambda: 0.0
        # What the latest snapshots took from training, and how long their copies ran.
        self._measured: deque[tuple[float, float]] = deque(maxlen=_MEASUREMENTS)
        self._stall: float | None = None
        self._warned = False
        # Where failures leave a replica, more snapshots would save no work.
        self._failures_lose_work = not (resumed and resumed.is_replica)
        # After a failure in mid-step, nothing says whether these belong to the replica's step.
        if not (self.state.callback_state.callbacks or self.state.strategy.average):
            supervision.rescue = self._rescue

    def begin(self) -> None:
        """Resets the timer, as training starts from the present state or after a rollback."""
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

    def pinnable_bytes(self, state: dict[str, Any]) -> float:
        """The bytes that a save may pin: this rank's part of the budget, less its snapshots."""
        world = self.state.world
        if world.device.type != "cuda":
            return 0
        taken = self.snapshots.bytes_needed(FlatState(state)) if self.snapshots else 0
        # A budget of 0 turns off only the snapshots; saves then get the default budget.
        return _budget(self.gib or None) / world.local_size - taken

    def is_due(self, between_failures: float | None) -> bool:
        """Whether this rank is ready for a snapshot. One is taken when all ranks are."""
        snapshots = self.snapshots
        if not snapshots or not snapshots.fits or snapshots.busy:
            return False
        if self._stall is not None:
            # A GPU trains on while its host's cores do the copying.
            shared_cores = snapshots.effort.cpu if self.state.world.device.type == "cpu" else 0
            self._measured.append((self._stall + shared_cores, snapshots.effort.duration))
            self._stall = None
        interval = _FIRST_SNAPSHOT_SECONDS
        if self._measured:
            cost, duration = map(min, zip(*self._measured, strict=True))
            between_failures = between_failures if self._failures_lose_work else None
            interval = cadence.snapshot_interval(cost, duration, between_failures)
        return self.clock() - self._taken_at >= interval

    def take(self) -> None:
        """Takes a snapshot. All ranks call it together, and none may be busy with the last."""
        trainer = self.trainer
        snapshots = self.snapshots
        trainer.account_for_skipped_steps()
        if not snapshots or not snapshots.fits or trainer.divergence.streak:
            return
        self.supervision.heartbeat.beat("save")
        start = time.thread_time()
        trainer.monitor.compare_replicas(self.state.progress.step)
        local_state = FlatState(self.state.collect())
        collect_seconds = time.thread_time() - start
        if not snapshots.prepare(local_state):
            trainer.reporter.event("snapshots_off", budget_gib=snapshots.budget / 2**30)
            trainer.reporter.say("snapshots do not fit launch.snapshot_gib, so they are off")
            return
        if snapshots.lacks_room_for_copies and not self._warned:
            self._warned = True
            trainer.reporter.say(_NO_COPIES)
        start = self.clock()
        snapshots.take(local_state, self._info())
        self._taken_at = self.clock()
        self._stall = collect_seconds + self._taken_at - start

    def take_and_wait(self) -> None:
        """Returns once the present state is a snapshot on all nodes. All ranks call it together."""
        if self.snapshots:
            self.snapshots.wait()
            self.state.world.barrier()
            self.take()
            self.snapshots.wait()
            self.state.world.barrier()

    def _info(self) -> SnapshotInfo:
        info = self.state.info
        return SnapshotInfo(
            self.state.saved_progress(),
            self.trainer.attempt.number,
            info.fingerprint,
            self.unsaved_seconds(),
            info.labels,
        )

    def _rescue(self) -> None:
        """After a failure, keeps this rank's replica as a snapshot, if it is complete.

        It is called from any thread, while the training thread may be anywhere in a step.
        """
        replica = self.state.strategy.replica() if self.snapshots else None
        if not replica or not self.snapshots or not replica.result.grad_norm.isfinite():
            return
        start = self._start_progress
        info = self._info()
        step = info.progress.step
        if start.samples + self.state.distance(start.step, step) < replica.samples:
            step += 1  # The loop had not yet counted it.
        progress = replace(info.progress, step=step, samples=replica.samples)
        info = replace(info, progress=progress, result=replica.result.numbers())
        self.snapshots.rescue(FlatState(replica.state), info)


def _budget(gib: float | None) -> float:
    """The bytes that a node's snapshots may take: `gib` GiB, or a quarter of its memory."""
    return devices.host_memory() / 4 if gib is None else gib * 2**30
