"""The callback that watches each step: health, divergence, the profiler and the time ledger."""

from trainer.config.schema.training import HealthConfig, LogConfig
from trainer.health.stragglers import WINDOW
from trainer.run.directory import RunDir
from trainer.telemetry.profiler import Tracer
from trainer.training.callbacks.run import Run
from trainer.training.trainer import Trainer


class Monitoring:
    """Runs the health checks and accounts for the step's time. It never waits for a GPU."""

    def __init__(self, trainer: Trainer, health: HealthConfig, log: LogConfig, run: RunDir) -> None:
        self.trainer = trainer
        self.health = health
        self._tracer = Tracer(log, run, trainer.world.rank)
        self._profiled_steps = {first + n for first in log.profile_steps for n in range(WINDOW)}

    def before_step(self, run: Run) -> None:
        """Starts the profiler, if it is to trace the coming step. Only our callbacks have this."""
        self._tracer.before(run.step + 1)

    def on_step(self, run: Run) -> None:
        """Takes in a finished step."""
        trainer = self.trainer
        step = run.step
        trainer.heartbeat.step = step
        while trainer.state.notices:
            trainer.reporter.say(trainer.state.notices.pop(0))
        self._tracer.after(step)
        self._watch(step)
        trainer.divergence.observe(step, trainer.result.grad_norm)
        trainer.reporter.advance(step)

    def close(self) -> None:
        """Stops the profiler and the hardware sensors."""
        self._tracer.close()
        self.trainer.monitor.sensors.close()

    def _watch(self, step: int) -> None:
        """Feeds the health monitor and the ledger, and pauses to pace the GPUs."""
        trainer = self.trainer
        monitor = trainer.monitor
        batch = trainer.state.stages.at(step).global_batch
        monitor.observe(step, batch, step == trainer.last_step, step in self._profiled_steps)
        if trainer.due(self.health.checksum_every):
            monitor.compare_replicas(step)
        pause = monitor.pause(trainer.step_began) if self.health.governed else 0
        trainer.accounts.step(step, trainer.state.step_timer.data_wait)
        trainer.accounts.rebook_as_data_wait(monitor.others_waited)
        monitor.others_waited = 0.0
        if pause:
            with trainer.accounts.charging("pacing"):
                trainer.heartbeat.rest(pause, lambda: trainer.stop_signal.raised)
        trainer.reporter.ledger(trainer.accounts.row(monitor.joules))
