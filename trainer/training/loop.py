"""The training loop."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path

from trainer.data.batching.loader import Batch
from trainer.data.formats.mixture import Mixture
from trainer.data.streaming.parts import Refused
from trainer.strategies import StepResult
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.setup.train_state import TrainState
from trainer.training.streams import Streams
from trainer.training.trainer import Trainer


def train(trainer: Trainer, checkpointer: Checkpointer, stream_folder: Path) -> None:
    """Trains until the last step is saved, or one at which the run was asked to stop."""
    results = steps(trainer.state, trainer.last_step, trainer.log_every, stream_folder)
    with contextlib.closing(results):
        while not checkpointer.after_step():
            trainer.before_step()
            try:
                result = next(results)
            except Refused as error:
                _save_before(error, trainer, checkpointer)
                raise
            trainer.after_step(result)


def _save_before(error: Refused, trainer: Trainer, checkpointer: Checkpointer) -> None:
    """Saves the last step. `Salvage` would need a supervisor, and has only the last snapshot."""
    if trainer.progress.step:
        checkpointer.save_and_wait()
        trainer.world.barrier()
        error.args = (f"{error}; the run is saved at step {trainer.progress.step}",)


def steps(
    state: TrainState, last_step: int, log_every: int = 1, stream_folder: Path | None = None
) -> Generator[StepResult, None, None]:
    """Takes the optimizer steps up to `last_step`, and yields the result of each."""
    progress = state.progress
    streams = Streams(state, last_step)
    with streams.opened(stream_folder):
        for batch in state.step_timer.fetching(_batches(state, last_step, streams)):
            step = progress.step + 1
            logged = step == last_step or step % log_every == 0
            result = state.strategy.step(batch, state.learning_rate(step), logged)
            progress.step = step
            progress.samples = batch.stop
            state.train_loader.trained(batch)
            streams.trained(batch.stop)
            yield result


def _batches(state: TrainState, last_step: int, streams: Streams) -> Iterator[Batch]:
    """The batches that are still to come, from one stage or jump to the next."""
    progress = state.progress
    loader = state.train_loader
    jumps = [step for step, _ in progress.jumps if step < last_step]
    for end in [*jumps, last_step]:
        for stage, count in state.stages.spans(progress.step, end):
            start = progress.samples + progress.jumped(progress.step, progress.step + 1)
            size = stage.global_batch
            if isinstance(loader.source, Mixture):
                progress.mixture = loader.source.reweigh(progress.mixture, start, stage.weights)
            stop = start + count * size
            batches = loader.batches(start, stop, size)
            for first in range(start, stop, size):
                streams.reach(first, min(stop, first + size * (loader.horizon or 1)))
                yield next(batches)
