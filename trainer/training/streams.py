"""Keeps the streamed sources of a run in step with its batches."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.data.formats.mixture import Mixture, streams_in
from trainer.data.streaming.supply import Share
from trainer.training.setup.train_state import TrainState
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed


@contextlib.contextmanager
def streaming(
    state: TrainState, last_step: int, folder: Path | None
) -> Iterator[Callable[[int, int], None]]:
    """Opens the streams at the state's place. All ranks call it together.

    It yields a function that has to get each batch's stream positions before that is loaded.
    Without a `folder` that all ranks see, each one tokenises everything for itself.
    """
    loader = state.train_loader
    world = state.world
    progress = state.progress
    source = loader.source
    streams = streams_in(source)

    def reach(start: int, stop: int) -> None:
        spans = source.spans(start, stop) if isinstance(source, Mixture) else {"": (start, stop)}
        left = last_step - progress.step - 1
        places = {k: one.reach(*spans[k], left) for k, one in streams.items() if k in spans}
        progress.streams = progress.streams | places  # A save under way has the old one.

    if not streams:
        yield lambda start, stop: None
        return
    with contextlib.ExitStack() as stack:
        rank, ranks = (world.rank, world.size) if folder else (0, 1)
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # A key has the files' times, which differ between the nodes' own copies.
        keys = world.broadcast_object({label: stream.key for label, stream in streams.items()})
        for label, stream in streams.items():
            seed = derive_seed(loader.seed, "stream", label)
            stored = progress.streams.get(label)
            if stored and stored["fingerprint"] != stream.fingerprint:
                raise InputError(
                    f"data.sources.{label} no longer gives the same samples; restore it, or give "
                    "it a new label"
                )
            own = folder / f"{keys[label]}-{seed:x}"
            note = functools.partial(_note, state.notices, label)
            share = Share(rank, ranks, stream.workers)
            stack.enter_context(stream.opened(stored, seed, own, share, note))
        world.barrier()
        yield reach


def _note(notices: list[str], label: str, line: str) -> None:
    notices.append(f"{label}: {line}" if label else line)
