"""Finds and loads a run's own newest state: a replica or snapshot, a checkpoint, or none."""

import contextlib

from trainer.checkpoint.compatibility import CheckpointFinder
from trainer.checkpoint.format import Age, Damaged
from trainer.checkpoint.owner import Owner, refuse_a_copy
from trainer.checkpoint.snapshots.finding import SnapshotFinder
from trainer.checkpoint.snapshots.freeing import make_room_for_larger_shards
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema.training import CheckpointConfig
from trainer.distributed.world import World
from trainer.run.directory import RunDir
from trainer.telemetry.reporter import Reporter
from trainer.training.course import RunState
from trainer.training.supervision import Supervision
from trainer.utils.errors import InputError, using_storage


class NewestState:
    """All ranks use it together. It writes nothing before `take_over_store`."""

    def __init__(
        self,
        config: CheckpointConfig,
        run: RunDir,
        store: CheckpointStore,
        supervision: Supervision,
        world: World,
        on_host: bool,
    ) -> None:
        """`on_host` says that the ranks train in the memory that the snapshots share."""
        self.checkpoint_config = config
        self.run_dir = run
        self.store = store
        self.supervision = supervision
        self.world = world
        self.finder = CheckpointFinder(store, world)
        saved_age = Age()
        with world.sync_errors(), using_storage(store.url):
            if world.rank == 0 and (newest := next(store.manifests(), None)):
                saved_age = newest.progress.age
            if world.rank == 0 and config.dir:
                refuse_a_copy(run, supervision.fence.holder.token, store.url)
                if newest:
                    Owner.of(run).check(newest, store.url)
        # The age of the newest checkpoint.
        self.saved_age = world.broadcast_object(saved_age)
        self.snapshot_finder = SnapshotFinder(supervision.memory, world)
        self.snapshot = None
        if supervision.memory.descriptors:
            # Reading verifies it, and a checkpoint can still be loaded over a damaged one. But
            # without any, whether the model needs initial weights must be known before it is built.
            verify = not self.finder.steps
            self.snapshot = self.snapshot_finder.newest(self.saved_age, verify)
            if on_host:
                kept = self.snapshot.identity if self.snapshot else None
                make_room_for_larger_shards(supervision.memory, world, kept)
        if not (self.snapshot or self.finder.newest()):
            with world.sync_errors(), using_storage(run.path):
                if world.rank == 0:
                    _refuse_lost_checkpoints(run, store)

    def load_own(self, state: RunState) -> None:
        """Loads it into `state`, if there is one. What is damaged gives way to the next."""
        while self.snapshot:
            try:
                state.load(self.snapshot)
                break
            except Damaged:
                self.snapshot = self.snapshot_finder.newest(self.saved_age, verify=True)
        else:
            self.finder.load(state.load)
            checkpoint = self.finder.newest()
            self.saved_age = checkpoint.progress.age if checkpoint else Age()
        # A stop by the user's code holds for the launch in which it came, and a new one goes on.
        launched_at = self.world.broadcast_object(self.supervision.launched_at)
        if (state.progress.stopped_at or 0) < launched_at:
            state.progress.stopped_at = None

    def take_over_store(self, stack: contextlib.ExitStack) -> None:
        """On rank 0: makes this attempt the store's only writer, until `stack` is closed."""
        with using_storage(self.store.url):
            self.store.storage.take_over(self.supervision.fence)
        stack.callback(self.store.storage.leave)

    @property
    def scores(self) -> dict[str, float]:
        """The scores in the run's own checkpoint, if the state comes from that."""
        checkpoint = None if self.snapshot else self.finder.newest()
        return checkpoint.manifest.scores if checkpoint else {}

    @property
    def source(self) -> str:
        """Where the resumed state comes from: "replica", "snapshot", "checkpoint" or "start"."""
        if self.snapshot:
            return "replica" if self.snapshot.note.result else "snapshot"
        return "checkpoint" if self.finder.steps else "start"

    def announce_damage(self, reporter: Reporter) -> None:
        """Reports the checkpoints and snapshots that could not be used."""
        set_aside_damaged(self.finder, reporter)
        for reason in self.snapshot_finder.damage:
            reporter.event("snapshot_rejected", reason=reason)
            reporter.say(f"a snapshot is damaged: {reason}")
        if (partial := self.snapshot_finder.incomplete) and not self.snapshot:
            reporter.say(
                f"the nodes that are left lack part of the snapshot of step {partial.step}"
            )

    def announce(self, reporter: Reporter, step: int, reached: int) -> None:
        """Reports that the run resumes at `step`, if it does. It has `reached` that step before."""
        repeated = max(0, reached - step)
        if step or repeated:
            reporter.event("resume", step=step, source=self.source, repeated=repeated)
            source = "nothing was saved" if self.source == "start" else self.source
            reporter.say(f"resuming from step {step} ({source}); {repeated} step(s) are repeated")


def set_aside_damaged(finder: CheckpointFinder, reporter: Reporter) -> None:
    """Reports each checkpoint that `finder` has rejected, and moves it out of the way."""
    for step, reason in finder.rejected.items():
        reporter.event("checkpoint_rejected", step=step, reason=reason)
        if finder.world.rank == 0:
            reporter.say(f"{reason}; set aside as {finder.store.set_aside(step, 'damaged')}")


def _refuse_lost_checkpoints(run: RunDir, store: CheckpointStore) -> None:
    """Refuses to start from step 0 if the run has saved checkpoints that `store` lacks."""
    before = run.stored_checkpoints() if run.has_config() else store.url
    if before != store.url and CheckpointStore(before).steps():
        raise InputError(
            f"this run's checkpoints are in {before}, and {store.url} has none; "
            "set checkpoint.dir as before, or move them"
        )
    if step := run.last_saved():
        raise InputError(
            f"this run has saved step {step}, and {store.url} holds no checkpoint; "
            "restore or mount it, or choose a new run.dir to start again"
        )
