"""Takes a run back to a checkpoint. A diverged run also skips the data that led there."""

from collections import Counter

from trainer.checkpoint.compatibility import CheckpointFinder
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.recovery.newest import set_aside_damaged
from trainer.training.trainer import Trainer
from trainer.utils.errors import Corrupted, Diverged, FatalError

# Unless it saves by steps, a run takes back so many steps before those that were not finite.
_STEPS_BACK = 10
# If that does not help, it goes back this many times as far.
_FURTHER = 10


class Rollbacks:
    """Recovers from divergence and corrupted weights without restarting the process."""

    def __init__(self, trainer: Trainer, checkpointer: Checkpointer) -> None:
        self.trainer = trainer
        self.checkpointer = checkpointer
        # How often corruption has led back to each checkpoint, by its step.
        self._corruptions: Counter[int] = Counter()

    def roll_back_corrupted(self, error: Corrupted) -> None:
        """Reloads the newest checkpoint after replicas were found to differ.

        Replicas are compared before each save, so that checkpoint is from before the corruption.
        """
        checkpointer = self.checkpointer
        state = self.trainer.state
        reporter = self.trainer.reporter
        checkpointer.supervision.heartbeat.beat("start")
        rescue = checkpointer.supervision.rescue
        checkpointer.supervision.rescue = lambda: None
        state.world.barrier()  # A rank that fails now halts the others, and none may rescue then.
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
        self.trainer.begin()
        checkpointer.begin(state.progress.age)
        checkpointer.supervision.rescue = rescue

    def roll_back_diverged(self, error: Diverged) -> None:
        """Goes back to a step before the divergence, and skips the samples since then.

        That step follows from the state alone. Which checkpoints exist depends on time and on
        failures, so it only decides how many steps are repeated on the way there.
        All ranks call it together. It raises if there is no checkpoint or no rollback left.
        """
        checkpointer = self.checkpointer
        trainer = self.trainer
        state = self.trainer.state
        progress = state.progress
        checkpointer.supervision.heartbeat.beat("start")
        try:
            checkpointer.wait_for_save()
        except Diverged as earlier:
            error = earlier
        first, last = self._diverged_steps(error)
        finder = CheckpointFinder(checkpointer.saver.store, state.world)
        all_steps = finder.steps
        good_steps = [step for step in all_steps if step < error.first]
        if not good_steps or progress.rollbacks >= state.train.max_rollbacks:
            why = (
                "train.max_rollbacks is used up" if good_steps else "there is no earlier checkpoint"
            )
            raise Diverged(f"{error}, and {why}. Check the data, or lower optimizer.lr")
        target = max(self._target(first, error.first - 1), good_steps[0])
        jumps = [jump for jump in progress.jumps if jump[0] < target]
        jumps.append([target, state.distance(target, last)])
        rollbacks = progress.rollbacks + 1
        finder.steps = [step for step in good_steps if step <= target]
        self._load(finder, error)
        if state.world.rank == 0:
            for step in all_steps:
                if step > target:
                    finder.store.set_aside(step, "diverged")
        saved_age = progress.age
        progress.rollbacks = rollbacks
        progress.diverged_at = last
        progress.stopped_at = None
        self._plan(jumps)
        skipped = progress.skipped[-1]
        trainer.reporter.event("rollback", step=progress.step, skipped=skipped, reason=str(error))
        trainer.reporter.say(
            f"{error}; going back to step {progress.step}, and after step {target} past samples "
            f"{skipped[0]} to {skipped[1]}"
        )
        trainer.begin()
        checkpointer.begin(saved_age)

    def _diverged_steps(self, error: Diverged) -> tuple[int, int]:
        """The streak that shows the divergence, also if a save has found the overflow before."""
        progress = self.trainer.state.progress
        first = error.last + 1
        if progress.not_finite and progress.not_finite[0] <= error.last <= progress.not_finite[1]:
            first = progress.not_finite[0]
        last = self.trainer.divergence.end_of_streak(first)
        return first, max(last, progress.diverged_at)

    def _target(self, first: int, latest: int) -> int:
        """The step to go back to, at most `latest`, for a streak that began at step `first`."""
        progress = self.trainer.state.progress
        target = first - 1 - _STEPS_BACK
        if first <= progress.diverged_at:  # The harm was done before the last target.
            before = progress.jumps[-1][0]
            latest = min(latest, before - 1)
            target = min(target, progress.diverged_at - _FURTHER * (progress.diverged_at - before))
        every = self.checkpointer.config.every
        return latest // every * every if every and isinstance(every, int) else target

    def _load(self, finder: CheckpointFinder, error: Diverged) -> None:
        try:
            finder.load(self.trainer.state.load)
        except FatalError as load_error:
            raise Diverged(f"{error}, and {load_error}") from None
        set_aside_damaged(finder, self.trainer.reporter)

    def _plan(self, jumps: list[list[int]]) -> None:
        """Gives the loaded state these jumps in place of those that it still had ahead."""
        state = self.trainer.state
        progress = state.progress
        progress.jumps = jumps
        progress.skipped = [span for span in progress.skipped if span[0] < progress.samples]
        for step, samples in jumps:
            if step >= progress.step:
                progress.skipped.append([state.position(step), state.position(step) + samples])
