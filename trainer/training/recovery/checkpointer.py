"""Decides between steps whether to save, to take a snapshot or to stop."""

import contextlib
import math
from typing import NoReturn

from trainer.checkpoint import cadence
from trainer.checkpoint.format import Age, Manifest
from trainer.checkpoint.owner import Owner
from trainer.checkpoint.saver import AsyncSaver
from trainer.config.schema import CommandConfig, Config
from trainer.config.secrets import public_tree
from trainer.run.best import Score, ranked_scores
from trainer.run.records import Row, has_evaluation
from trainer.training.course import Course
from trainer.training.recovery.best import BestSteps
from trainer.training.recovery.compile_caches import CompileCaches
from trainer.training.recovery.control import ControlFlags, ControlSync
from trainer.training.recovery.newest import NewestState
from trainer.training.recovery.outage import Outage
from trainer.training.recovery.snapshotter import OwedSave, Snapshotter
from trainer.utils.errors import InputError, SaveError, SaveGivenUp, lost_steps, using_storage

_STOP_CHECK_SECONDS = 0.5
_COPY_FAILED = (
    "warning: a snapshot could not be copied to another node; while that lasts, the loss of a node "
    "goes back to a checkpoint"
)
_PINNING_FAILED = (
    "CUDA refused to pin host memory, so snapshots and saves hold up training for longer; "
    "look at the node's free memory and at ulimit -l"
)
_OVER_BUDGET = (
    "the copy for a save does not fit the memory for snapshots, so it is not pinned, and saves "
    "hold up training for longer"
)


class Checkpointer:
    """Decides after each step whether to save, take a snapshot or stop, and does it.

    A save writes from a snapshot's slot, so no other snapshot is taken while it runs. One that is
    owed keeps that slot until it is committed, through an outage and through restarts.
    All ranks call `after_step` together.
    """

    def __init__(
        self,
        whole_config: Config | CommandConfig,
        course: Course,
        start: NewestState,
        needs_best: bool,
    ) -> None:
        """`start` has been loaded. With `needs_best`, `checkpoint.best_metric` has to exist."""
        self.needs_best = needs_best
        self.stored_config = public_tree(whole_config)
        self.course = course
        self.run = run = start.run_dir
        self.supervision = supervision = start.supervision
        snapshot = start.snapshot
        resumed = snapshot.identity if snapshot else None
        snapshotter = Snapshotter(course, supervision, whole_config.launch.snapshot_gib, resumed)
        self.snapshotter = snapshotter
        self.state = course.state
        self.config = config = whole_config.checkpoint
        world = self.state.world
        heartbeat = supervision.heartbeat
        self.clock = heartbeat.running
        self.saver = AsyncSaver(
            start.store, config, world, self._on_save_done, heartbeat.beat_if_saving, self.clock
        )
        self._outage = Outage(config.retry_seconds, self.clock, course.reporter)
        self._compile_caches = CompileCaches(supervision, world)
        snapshotter.unsaved_seconds = lambda: self.clock() - self._saved_at
        # The flags that ended training, once it has ended.
        self.flags = ControlFlags()
        self._run_dir = str(run.path.resolve())
        self._started = self.clock()
        self._stop_checked_at = 0.0
        self._warned: set[str] = set()
        # Whether a save has been started, and its outcome not yet taken in.
        self._saving = False
        note = snapshot.note if snapshot else None
        with using_storage(run.path):
            if config.dir and world.rank == 0:
                start.store.owner = Owner.of(run)
            unsaved_seconds = note.unsaved_seconds if note else 0.0
            self.begin(start.saved_age, unsaved_seconds, start.scores, note.owed if note else None)

    def begin(
        self,
        saved: Age,
        unsaved_seconds: float = 0.0,
        scores: Row | None = None,
        owed: Row | None = None,
    ) -> None:
        """Resets the timers, as training starts from the present state or after a rollback.

        `saved` is the age of the newest checkpoint, and `unsaved_seconds` the training time since
        it. `scores` are those of the checkpoint that has been loaded, and `owed` those of a
        snapshot whose save a failure has cut off.
        """
        progress = self.state.progress
        # The age of the last save that was started, and the step of the last that has succeeded.
        self._saved_age = saved
        self._committed_step = saved.step
        self._saved_at = self.clock() - unsaved_seconds
        self._control = ControlSync(self.state.world, progress.step)
        self._start_age = progress.age
        self._began_at = self.clock()
        self._best = BestSteps(self.config, self._best_so_far())
        self._start_scores = self._best.scores(progress.step) | (scores or owed or {})
        self._resumes_a_save = owed is not None
        self._owed: OwedSave | None = None
        self.snapshotter.begin()

    def _best_so_far(self) -> list[Score]:
        """The best scores up to the present step. Those of later steps will come again."""
        if not self.config.keep_best:
            return []
        world = self.state.world
        scores = ranked_scores(self.run, self.config) if world.rank == 0 else []
        scores = [score for score in scores if score.step <= self.state.progress.step]
        for score in scores:
            self.saver.store.note_scores(score.step, {score.metric: score.value})
        return world.broadcast_object(scores[: self.config.keep_best])

    def after_step(self) -> bool:
        """Does what is due after this step, and says whether training ends here."""
        course = self.course
        progress = self.state.progress
        flags = ControlFlags()
        if self._control.due(progress.step) or course.stopping:
            flags = self._control.sync(progress.step, self._local_flags())
            self._compile_caches.share()
        if progress.stopped_at:
            flags = flags._replace(asked_to_stop=True)
        ends = progress.step == course.last_step or flags.signalled or flags.asked_to_stop
        if self._saving and not flags.saving:
            self.wait_for_save()
        self._rank_step()
        if flags.copy_failed:
            self._warn_once(_COPY_FAILED)
        if ends or flags.out_of_retries:
            self.save_and_wait()
        elif self._owed and self._outage.error and not self._owes_this_step():
            if flags.retry:
                self._write_again()
        elif self._is_save_due(flags):
            self._save(final=False)
        if self.needs_best:
            self._check_best_metric()
        if ends:
            self.flags = flags
            if progress.step in self._best and self.state.world.rank == 0:
                self.saver.store.prune(self.config, progress.step)
        elif not (flags.no_snapshot or self._saving or self._owed):
            with course.accounts.charging("saving"):
                self.snapshotter.take()
                self._warn_of_unpinned_copies()
        return ends

    def _rank_step(self) -> None:
        """Ranks this step for `keep_best`, which may release an earlier one from being owed."""
        step = self.state.progress.step
        self._best.add(step, self.course.scores)
        if step in self._best and self.state.world.rank == 0:
            # Its checkpoint may be from before its evaluation.
            self.saver.store.note_scores(step, self._best.scores(step))
        if (owed := self._owed) and owed.only_as_best and owed.step not in self._best:
            self._owed = self.snapshotter.owed = None

    def _owes_this_step(self) -> bool:
        """Whether this very step has to be saved, since no later one could stand in for it."""
        step = self.state.progress.step
        return self._is_wanted() or (step in self._best and step > self._saved_age.step)

    def _is_wanted(self) -> bool:
        """Whether `keep_every`, a callback or a fork wants this step. A streak puts that off."""
        course = self.course
        is_milestone = cadence.is_milestone(self.config, course.progress.step, self._saved_age.step)
        wanted = is_milestone or course.save_requested or self._resumes_a_save
        return wanted and not course.progress.streak

    def _is_save_due(self, flags: ControlFlags) -> bool:
        progress = self.state.progress
        if self._owes_this_step():
            return True
        if progress.rollbacks > self._saved_age.rollbacks:
            # A rollback is on record only once there is a checkpoint after its target.
            return progress.step > self._start_age.step
        return (
            # These can wait until the last snapshot has reached its holder.
            ((flags.save or flags.retry) and not flags.copying)
            or cadence.due_by_step(self.config, progress.step, self._saved_age.step)
            or bool(self.config.keep_best and has_evaluation(self.course.scores))
        )

    def save_if_last_step(self) -> None:
        """Saves the last step before it is evaluated, so that a fault there loses no training."""
        if self.state.progress.step == self.course.last_step:
            self.save_and_wait()

    def save_changes(self) -> None:
        """After `on_end`: saves the last step again, if a callback has changed it or asks to."""
        if self.course.save_requested or self.course.weights_written:
            self.save_and_wait()

    def _check_best_metric(self) -> None:
        """Ends the run, with this step saved, if the metric that it goes by does not exist."""
        if not (complaint := self._best.complaint(self.course.scores)):
            return
        # A callback may log it later, and a task need not have an accuracy.
        if self.course.has_own_metrics or self.config.best_metric == "val_accuracy":
            self.course.reporter.say(complaint)
            return
        self.save_and_wait()
        self.state.world.barrier()
        raise InputError(complaint)

    def _local_flags(self) -> ControlFlags:
        """What this rank alone thinks is due, before the ranks combine their flags."""
        now = self.clock()
        supervision = self.supervision
        saver = self.saver
        between_failures = self._seconds_between_failures()
        interval = self.config.seconds
        if self.config.every == "auto":
            interval = cadence.save_interval(saver.cost, saver.duration, between_failures)
        asked_to_stop = False
        if self.state.world.rank == 0 and now - self._stop_checked_at > _STOP_CHECK_SECONDS:
            with contextlib.suppress(OSError):  # The reporter warns of a run directory that fails.
                supervision.fence.check_if_due()
                asked_to_stop = self.run.stop_requested(supervision.fence.holder.token)
            self._stop_checked_at = now
        outage = self._outage
        return ControlFlags(
            save=interval is not None and now - self._saved_at >= interval,
            retry=bool(outage.error) and not self._saving and not outage.seconds_to_retry,
            signalled=supervision.stop.raised,
            asked_to_stop=asked_to_stop,
            out_of_retries=outage.has_expired,
            copy_failed=self.snapshotter.copy_failed,
            saving=saver.busy,
            copying=self.snapshotter.busy,
            no_snapshot=not self.snapshotter.is_due(between_failures, self._seconds_to_save()),
        )

    def _seconds_to_save(self) -> float:
        """About how long it is until a step comes that has to be saved on the spot."""
        step = self.state.progress.step
        steps = min(cadence.steps_to_save(self.config, step), self.course.last_step - step)
        taken = step - self._start_age.step
        return steps * (self.clock() - self._began_at) / taken if taken else math.inf

    def _seconds_between_failures(self) -> float | None:
        """The mean seconds between the run's recent failures, or None if it has had none."""
        seconds = self.supervision.seconds + self.clock() - self._started
        return seconds / self.supervision.failures if self.supervision.failures else None

    def save_and_wait(self) -> None:
        """Returns once this state is saved."""
        self._save(final=True)
        self._wait_until_committed()

    def _wait_until_committed(self) -> None:
        """Waits for the save in flight. Storage that fails is tried again, within limits."""
        course = self.course
        outage = self._outage
        stop = self.supervision.stop
        while True:
            self.wait_for_save()
            lost = lost_steps(self.state.progress.step, self._committed_step)
            # Told ahead, since this rank may be halted before it can raise.
            self.supervision.tell("unsaved", outage.error and (str(outage.error), lost))
            if not outage.error:
                return
            outage.error.lost = lost
            with course.outside_training("saving"):
                self.snapshotter.publish_and_wait()
                signalled, expired = course.world.all_reduce_max([stop.raised, outage.has_expired])
                if signalled or expired:
                    self._give_up(outage.error, expired=bool(expired))
                course.heartbeat.rest(outage.seconds_to_retry, lambda: stop.raised)
            self._write_again()

    def _write_again(self) -> None:
        self.saver.write()
        self._saving = True

    def _give_up(self, error: SaveError, expired: bool) -> NoReturn:
        """Ends the attempt. After a signal, the supervisors may still go on from the snapshot."""
        if not expired:
            raise error
        limit = f"giving up after checkpoint.retry_seconds={self.config.retry_seconds:g}"
        raise SaveGivenUp("; ".join(filter(None, [str(error), limit, error.lost])))

    def _save(self, final: bool) -> None:
        """Starts an asynchronous save, unless this state is saved already."""
        course = self.course
        state = self.state
        course.settle()
        self.wait_for_save()
        owes = self._owes_this_step()
        if self._owed:  # It has failed, and the only copy of its step is in the way.
            if not (owes or final):
                return
            self._write_again()
            self._wait_until_committed()
        unsaved = state.progress.age != self._saved_age or self._outage.error
        changed = unsaved or course.weights_written
        # A diverging run is not saved, or its checkpoints would push out the good, older ones.
        diverges = course.progress.streak and not final
        if not (changed or course.save_requested) or (diverges and not owes):
            self._resumes_a_save = False
            return
        manifest = self._manifest()
        if owes:
            owed = OwedSave(state.progress.step, manifest.scores, not self._is_wanted())
            self._owed = self.snapshotter.owed = owed
        course.save_requested = course.weights_written = self._resumes_a_save = False
        with course.outside_training("saving"):
            course.compare_replicas()
            self.supervision.heartbeat.beat("save")
            tensors = state.collect()
            staged = self.snapshotter.stage(tensors)
            pinnable = 0 if staged else self.snapshotter.pinnable_bytes()
            self.saver.save(tensors, manifest, staged, pinnable)
            # A final save may precede its step's evaluation or follow `on_end`, which only a
            # checkpoint shows.
            if not final:
                self.snapshotter.publish()
            self._warn_of_unpinned_copies()
        self._saving = True
        self._saved_age = state.progress.age
        self._saved_at = self.clock()

    def _manifest(self) -> Manifest:
        state = self.state
        restored = self._start_scores if state.progress.age == self._start_age else {}
        return Manifest(
            state.saved_progress(),
            self.stored_config,
            state.info,
            self.course.attempt.run_id,
            {
                k: v
                for k, v in (restored | self.course.scores).items()
                if k.startswith("val_") or k == self.config.best_metric
            },
            state.aliases,
            launch=self.supervision.fence.holder.token,
            run_dir=self._run_dir,
        )

    def wait_for_save(self) -> None:
        """Waits for the save in flight, if there is one. A failure of storage begins an outage."""
        if not self._saving:
            return
        self._saving = False
        if self.saver.busy:
            self.supervision.heartbeat.beat("save")
        try:
            with self.course.outside_training("saving"):
                self.saver.wait()
        except SaveError as error:
            self._outage.note_failure(error)
        else:
            self._owed = None
            self._committed_step = self._saved_age.step
            self._outage.note_success(self._committed_step)

    def settled_step(self) -> int:
        """The step of the last checkpoint, once a save in flight has ended. It needs no rank."""
        self.wait_for_save()
        return self._committed_step

    def _warn_of_unpinned_copies(self) -> None:
        """Says once why copies from the GPU go to memory that is not pinned, on any rank."""
        if self.state.world.device.type != "cuda":
            return
        failed = self.saver.pinning_failed or self.snapshotter.pinning_failed
        on_any_rank = self.state.world.all_reduce_max([failed, self.saver.over_budget])
        for line, applies in zip((_PINNING_FAILED, _OVER_BUDGET), on_any_rank, strict=True):
            if applies:
                self._warn_once(line)

    def _warn_once(self, line: str) -> None:
        if line not in self._warned:
            self._warned.add(line)
            self.course.reporter.say(line)

    def _on_save_done(self, step: int, error: Exception | None) -> None:
        if not error:
            self.snapshotter.owed = None
            self.course.reporter.event("checkpoint", step=step)
        elif isinstance(error, SaveError):
            self.course.reporter.event("checkpoint_failed", step=step, reason=str(error))
