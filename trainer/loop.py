"""The training loop."""

from collections.abc import Iterator

from trainer.parts import Parts
from trainer.schedule import learning_rate
from trainer.session import Session
from trainer.strategies import StepResult


def steps(parts: Parts, last_step: int) -> Iterator[tuple[StepResult, float]]:
    """Takes the steps up to `last_step`, yielding the result and learning rate of each."""
    config, progress = parts.config, parts.progress
    size = config.train.global_batch
    stop = progress.samples + (last_step - progress.step) * size
    for batch in parts.train_loader.batches(progress.samples, stop, size):
        step = progress.step + 1
        lr = learning_rate(config.schedule, config.optimizer.lr, config.train.steps, step)
        result = parts.strategy.step(batch, lr)
        progress.step, progress.samples = step, progress.samples + size
        yield result, lr


def train(parts: Parts, session: Session, last_step: int) -> None:
    config = parts.config
    for result, lr in steps(parts, last_step):
        step = parts.progress.step
        last = step == last_step
        session.observe(result)
        if last or step % config.log.every == 0:
            session.log(result, lr)
        if config.eval.every and (last or step % config.eval.every == 0):
            session.evaluate()
        if last or session.cadence.due(step):
            session.save(last)
