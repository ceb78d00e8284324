"""What the loop, the checkpointer and the callbacks share while a rank trains."""

import bisect
import time
from typing import Any

from trainer.health.divergence import DivergenceDetector
from trainer.health.monitor import HealthMonitor
from trainer.run.directory import Attempt
from trainer.run.records import Row
from trainer.strategies import StepResult
from trainer.telemetry.accounts import Accounts
from trainer.telemetry.reporter import Reporter
from trainer.telemetry.speed import SpeedMeter
from trainer.training.course import Course
from trainer.training.setup.callback_state import EARLY_STOPPING
from trainer.training.setup.train_state import TrainState
from trainer.training.supervision import Supervision


class Trainer(Course):
    """Calls the callbacks, and keeps what they log and ask for. All ranks use it together."""

    state: TrainState
    # Of the latest step.
    result: StepResult
    step_began: float
    # What each callback is given.
    run: Any

    def __init__(
        self,
        state: TrainState,
        reporter: Reporter,
        attempt: Attempt,
        supervision: Supervision,
        monitor: HealthMonitor,
        accounts: Accounts,
        log_every: int,
        peak_flops: float | None,
    ) -> None:
        super().__init__(state, reporter, attempt, supervision, accounts)
        self.monitor = monitor
        self.log_every = log_every
        self.heartbeat.pass_counter = state.strategy.setup.pass_counter
        self.has_own_metrics = bool(state.callback_state.callbacks.keys() - {EARLY_STOPPING})
        self.last_step = state.train.last_step
        self.callbacks: list[Any] = []
        # The latest value of each metric.
        self.metrics = state.callback_state.metrics
        self._peak_samples_per_second = None
        if state.flops_per_sample and peak_flops:
            self._peak_samples_per_second = peak_flops * self.world.size / state.flops_per_sample
        self.begin()

    def begin(self) -> None:
        """Resets what is measured, as training starts from the present state or a rollback."""
        info = self.state.info
        length = info.shape[0] if info.vocab_size and info.shape else None
        tokens = self.state.data.tokens_per_sample or length
        self.speed = SpeedMeter(
            self.samples_trained, tokens, self._peak_samples_per_second, self.heartbeat.running
        )
        self.divergence = DivergenceDetector(
            self.progress, self.state.train, self.state.loss_scale.dynamic
        )
        self.heartbeat.step = self.progress.step
        self.monitor.compared = self.progress.step
        self.scores = {}
        # The part of the scores that is not yet written.
        self._row: Row = {}
        self.save_requested = False
        self.weights_written = False

    def fire(self, hook: str) -> None:
        """Calls `hook` of each callback that has it, in their order."""
        for callback in self.callbacks:
            if method := getattr(callback, hook, None):
                method(self.run)

    def before_step(self) -> None:
        """Beats the heartbeat. The last step keeps its scores, as it may yet have to be saved."""
        self.weights_written = False
        self.heartbeat.beat("step")
        self.fire("before_step")
        self.step_began = time.perf_counter()

    def after_step(self, result: StepResult) -> None:
        """Hands a finished step to the callbacks."""
        self.result = result
        self.scores = {}
        self.fire("on_step")

    def due(self, every: int) -> bool:
        """Whether the present step is a multiple of `every` or the last one. 0 means never."""
        step = self.progress.step
        return bool(every and step) and (step % every == 0 or step == self.last_step)

    def log(self, values: Row) -> None:
        """Adds `values` to the row that `write_row` writes next."""
        self._row |= values
        self.scores |= values
        self.metrics |= {"step": self.progress.step} | values

    def write_row(self) -> None:
        """Writes what has been logged since the last call, if anything has."""
        if self._row:
            row = {"step": self.progress.step, "time": time.time()} | self._row
            self.metrics |= row
            self._row = {}
            self.reporter.row(row)

    @property
    def samples_trained(self) -> int:
        """The samples consumed so far, without those that rollbacks have passed over."""
        return self.progress.samples - self.progress.jumped(0, self.progress.step)

    def compare_replicas(self) -> None:
        """Raises `Corrupted` if replicas of the weights differ."""
        self.monitor.compare_replicas(self.progress.step)

    def settle(self) -> None:
        """Records the steps skipped as not finite, and raises `Diverged` if they are too many."""
        steps = self.divergence.skipped_steps()
        for step in steps:
            stop = self.state.position(step)
            start = stop - self.state.stages.at(step).global_batch
            bisect.insort(self.progress.skipped, [start, stop])
            self.reporter.event("step_skipped", step=step)
        if steps and not self.state.loss_scale.dynamic:
            more = f" and {len(steps) - 1} more" if len(steps) > 1 else ""
            self.reporter.say(f"skipped step {steps[0]}{more}: loss or gradient not finite")
        self.divergence.check()
