"""Keeps the streamed sources of a run in step with its batches."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.data.formats.mixture import Mixture, streams_in
from trainer.data.streaming.source import StreamSource
from trainer.data.streaming.supply import Share
from trainer.training.setup.train_state import TrainState
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed


class Streams:
    """The streams among a run's sources, of which there may be none. All ranks use it together."""

    def __init__(self, state: TrainState, last_step: int) -> None:
        self._state = state
        self._last_step = last_step
        self._by_label = streams_in(state.train_loader.source)
        self._start = 0

    @contextlib.contextmanager
    def opened(self, folder: Path | None) -> Iterator[None]:
        """Without a `folder` that all ranks see, each one tokenises everything for itself."""
        with contextlib.ExitStack() as stack:
            if self._by_label:
                self._open(stack, folder)
            yield

    def _open(self, stack: contextlib.ExitStack, folder: Path | None) -> None:
        state = self._state
        world = state.world
        rank, ranks = (world.rank, world.size) if folder else (0, 1)
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # A key has the files' times, which differ between the nodes' own copies.
        keys = world.broadcast_object({label: one.key for label, one in self._by_label.items()})
        for label, stream in self._by_label.items():
            seed = derive_seed(state.train_loader.seed, "stream", label)
            stored = state.progress.streams.get(label)
            if stored and stored["fingerprint"] != stream.fingerprint:
                raise InputError(
                    f"data.sources.{label} no longer gives the same samples; restore it, or give "
                    "it a new label"
                )
            own = folder / f"{keys[label]}-{seed:x}"
            share = Share(rank, ranks, stream.workers)
            note = functools.partial(self._note, label)
            stack.enter_context(stream.opened(stored, seed, own, share, note))
        world.barrier()

    def reach(self, start: int, stop: int) -> None:
        """Waits for the samples at these stream positions, where the next batch begins."""
        self._start = start
        steps_left = self._last_step - self._state.progress.step - 1
        for _, stream, span in self._spans(stop):
            stream.reach(*span, steps_left)

    def trained(self, stop: int) -> None:
        """Notes in the progress where each stream goes on after the batch that ends at `stop`."""
        progress = self._state.progress
        places = {label: stream.place(end) for label, stream, (_, end) in self._spans(stop)}
        progress.streams = progress.streams | places  # A save under way has the old one.

    def _spans(self, stop: int) -> list[tuple[str, StreamSource, tuple[int, int]]]:
        source = self._state.train_loader.source
        spans = {"": (self._start, stop)}
        if self._by_label and isinstance(source, Mixture):
            spans = source.spans(self._start, stop)
        return [
            (label, one, spans[label]) for label, one in self._by_label.items() if label in spans
        ]

    def _note(self, label: str, line: str) -> None:
        self._state.notices.append(f"{label}: {line}" if label else line)
