"""The callbacks that fill and write the rows of `metrics.jsonl`. The user's run between them."""

from trainer.distributed import devices
from trainer.training.callbacks.run import Run
from trainer.training.trainer import Trainer


class StepMetrics:
    """Logs the loss, the rate and the speed, each `log.every` steps."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step(self, run: Run) -> None:
        """Logs the step if that is due. Reading its result waits for the device."""
        trainer = self.trainer
        if trainer.due(trainer.log_every):
            self.log_result(trainer.result.numbers())
            trainer.log(trainer.speed.read(trainer.samples_trained))
            trainer.log({"memory_gib": devices.peak_memory(trainer.world.device) / 2**30})

    def log_result(self, result: dict[str, float]) -> None:
        """Logs the losses and the gradient norm of the present step, with where the run stands."""
        trainer = self.trainer
        state = trainer.state
        step = trainer.progress.step
        trainer.log(result | {"lr": state.learning_rate(step)})
        if state.epoch_size:
            trainer.log({"epoch": trainer.progress.samples / state.epoch_size})
        if len(state.stages.batch_sizes) > 1:
            trainer.log({"global_batch": state.stages.at(step).global_batch})
        trainer.log({"world_size": trainer.world.size, "attempt": trainer.attempt.number})


class RowWriter:
    """Writes what the callbacks before it have logged, as one row."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step(self, run: Run) -> None:
        """Writes the row, and looks for skipped steps wherever that costs no wait for a GPU."""
        trainer = self.trainer
        trainer.write_row()
        if trainer.world.device.type == "cpu" or trainer.due(trainer.log_every):
            trainer.settle()

    def _write(self, run: Run) -> None:
        self.trainer.write_row()

    on_start = on_evaluation = on_end = _write
