"""The callback that scores the validation sets."""

from trainer.config.schema.training import EvalConfig
from trainer.training.callbacks.run import Run
from trainer.training.evaluation import evaluate
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.trainer import Trainer


class Evaluator:
    """Evaluates each `eval.every` steps and at the last, and then fires `on_evaluation`."""

    def __init__(self, trainer: Trainer, config: EvalConfig, checkpointer: Checkpointer) -> None:
        self.trainer = trainer
        self.config = config
        self.checkpointer = checkpointer

    def on_step(self, run: Run) -> None:
        """Evaluates if that is due."""
        self.evaluate_if_due(tell_callbacks=True)

    def evaluate_if_due(self, tell_callbacks: bool) -> None:
        """Without `tell_callbacks` it only writes the row, as they have seen this evaluation."""
        trainer = self.trainer
        if not (trainer.due(self.config.every) and trainer.state.val_loaders):
            return
        self.checkpointer.save_if_last_step()
        trainer.settle()
        with trainer.outside_training("evaluation"):
            if scores := evaluate(trainer.state, self.config.samples, self._should_continue):
                trainer.log(scores)
                if tell_callbacks:
                    trainer.fire("on_evaluation")
                trainer.write_row()

    def _should_continue(self) -> bool:
        """False once any rank has had a stop signal. The evaluation is redone after the resume."""
        trainer = self.trainer
        trainer.heartbeat.beat("eval")
        if trainer.progress.step != trainer.last_step:
            trainer.stopping = trainer.world.any_rank(trainer.stop_signal.raised)
        return not trainer.stopping
