"""Takes a run back to a checkpoint. A diverged run also skips the data in between."""

import contextlib
from collections import Counter

from trainer.checkpoint.compatibility import CheckpointFinder
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.recovery.resume import set_aside_damaged
from trainer.utils.errors import Corrupted, Diverged, FatalError


class Rollbacks:
    """Recovers from divergence and corrupted weights without restarting the process."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self.checkpointer = checkpointer
        # The step that the last divergence went back to, and the last step that had diverged.
        self._last_target = 0
        self._last_diverged = 0
        # How often corruption has led back to each checkpoint, by its step.
        self._corruptions: Counter[int] = Counter()

    def roll_back_corrupted(self, error: Corrupted) -> None:
        """Reloads the newest checkpoint after replicas were found to differ.

        Replicas are compared before each save, so that checkpoint is from before the corruption.
        """
        checkpointer = self.checkpointer
        state = self.checkpointer.state
        reporter = self.checkpointer.trainer.reporter
        checkpointer.supervision.heartbeat.beat("start")
        rescue = checkpointer.supervision.rescue
        checkpointer.supervision.rescue = lambda: None
        checkpointer.wait_for_save()
        finder = CheckpointFinder(checkpointer.saver.store, state.world)
        if not finder.steps:
            raise error  # The launcher handles it, by starting again.
        self._corruptions[finder.steps[-1]] += 1
        if self._corruptions[finder.steps[-1]] > state.train.max_rollbacks:
            raise FatalError(
                f"{error}, and train.max_rollbacks is used up. Run pitstop doctor; if the model "
                "changes its own weights in its forward pass, set health.checksum_every=0"
            )
        finder.load(state.load)
        state.progress.stopped_at = None  # The run has gone on since that stop.
        set_aside_damaged(finder, reporter)
        reporter.event("rollback", step=state.progress.step, skipped=None, reason=str(error))
        reporter.say(f"{error}; going back to step {state.progress.step}")
        checkpointer.trainer.begin()
        checkpointer.begin(state.progress.age)
        checkpointer.supervision.rescue = rescue

    def roll_back_diverged(self, error: Diverged) -> None:
        """Reloads a checkpoint from before the divergence, and skips the samples since then.

        All ranks call it together. It raises if there is no checkpoint or no rollback left.
        """
        checkpointer = self.checkpointer
        trainer = self.checkpointer.trainer
        state = checkpointer.state
        store = checkpointer.saver.store
        progress = checkpointer.state.progress
        checkpointer.supervision.heartbeat.beat("start")
        with contextlib.suppress(Diverged):
            checkpointer.wait_for_save()
        finder = CheckpointFinder(store, state.world)
        all_steps = finder.steps
        good_steps = [step for step in finder.steps if step < error.first]
        if error.first <= self._last_diverged:  # The harm was done before the last target.
            good_steps = [step for step in good_steps if step < self._last_target] or good_steps[:1]
        if not good_steps or progress.rollbacks >= state.train.max_rollbacks:
            why = (
                "train.max_rollbacks is used up" if good_steps else "there is no earlier checkpoint"
            )
            raise Diverged(f"{error}, and {why}. Check the data, or lower optimizer.lr")
        skip_to = trainer.position(error.last)
        rollbacks = progress.rollbacks + 1
        finder.steps = good_steps
        try:
            finder.load(state.load)
        except FatalError as load_error:
            raise Diverged(f"{error}, and {load_error}") from None
        set_aside_damaged(finder, trainer.reporter)
        if state.world.rank == 0:
            for step in all_steps:
                if step > progress.step and step not in finder.rejected:
                    store.set_aside(step, "diverged")
        saved_age = progress.age
        skip_from = progress.samples
        skipped = [skip_from, skip_to]
        progress.skipped.append(skipped)
        progress.samples = skip_to
        progress.rollbacks = rollbacks
        progress.stopped_at = None
        self._last_target = progress.step
        self._last_diverged = error.last
        trainer.reporter.event("rollback", step=progress.step, skipped=skipped, reason=str(error))
        trainer.reporter.say(
            f"{error}; going back to step {progress.step}, past samples {skip_from} to {skip_to}"
        )
        trainer.begin()
        checkpointer.begin(saved_age)
