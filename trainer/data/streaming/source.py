"""A stream as the `TokenSource` that loaders and mixtures read."""

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data import IGNORE
from trainer.data.streaming.lanes import Plan
from trainer.data.streaming.parts import BEGINS, ID, LEARNT, TOKEN, Cursor, Part, PartFiles
from trainer.data.streaming.pools import Anchor, Samples, samples_from
from trainer.data.streaming.supply import Share, Supply

# Parts are kept for so many steps: a rank's host may be behind the others, and so may a snapshot.
_KEPT_STEPS = 16
# While the run needs more pools than this, lanes may read ahead by as many epochs.
_FAR = 8


class StreamSource:
    """A `Source` of length 0, whose indices are stream positions.

    While it is `opened`, it has the samples that `reach` was last asked for. At other times it has
    only those of `preview`, for trial passes.
    """

    def __init__(self, plan: Plan, preview: Any, fingerprint: str, key: str) -> None:
        self.plan = plan
        self.preview = preview
        self.fingerprint = fingerprint
        # Unlike the fingerprint, it changes with a file's time.
        self.key = key
        # How many processes each rank has for it.
        self.workers = 1
        self._window: _Window | None = None

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return 0

    @contextlib.contextmanager
    def opened(
        self,
        stored: dict[str, Any] | None,
        seed: int,
        folder: Path,
        share: Share,
        note: Callable[[str], None],
    ) -> Iterator[None]:
        """Starts this rank's workers, at the place that `place` has given, or else the start."""
        anchor = Anchor(0, 0, [Cursor()] * self.plan.lanes)
        if stored:
            position, lent, cursors = stored["anchor"]
            anchor = Anchor(position, lent, [Cursor(*cursor) for cursor in cursors])
        files = PartFiles(folder)
        with contextlib.closing(Supply(self.plan, seed, anchor.cursors, files, share)) as supply:
            window = self._window = _Window(self.plan, seed, anchor, supply, note)
            try:
                yield
            finally:
                if self._window is window:
                    self._window = None

    def reach(self, start: int, stop: int, steps_left: int) -> None:
        """Waits for the samples `start` to `stop`, and forgets those before."""
        assert self._window
        self._window.reach(start, stop, stop + steps_left * (stop - start))

    def place(self, position: int) -> dict[str, Any]:
        """From where the stream gets to `position` soonest, for JSON. It has to have reached it."""
        assert self._window
        position, lent, cursors = self._window.around(position).anchor
        anchor = [position, lent, [list(cursor) for cursor in cursors]]
        return {"fingerprint": self.fingerprint, "anchor": anchor}

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Tensor, Tensor]:
        """As `Sequences.batch`."""
        if not self._window:
            return self.preview.batch(indices % len(self.preview), seed, position)
        rows = self._window.padded(indices)
        learnt = (rows & LEARNT).astype(bool)
        if self.plan.keeps_documents_apart:
            learnt &= (rows & BEGINS) == 0
        tokens = (rows & ID).astype(np.int64)
        targets = np.where(learnt, tokens, IGNORE)
        return torch.from_numpy(tokens[:, :-1].copy()), torch.from_numpy(targets[:, 1:].copy())

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """As `TokenSource.lengths`."""
        if not self._window:
            return self.preview.lengths(indices % len(self.preview), seed)
        return np.array([max(1, len(self._window.row(index)) - 1) for index in indices.tolist()])

    def document_starts(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """As `TokenSource.document_starts`."""
        if not self._window:
            return self.preview.document_starts(indices % len(self.preview), seed)
        starts = (self._window.padded(indices)[:, :-1] & BEGINS).astype(bool)
        starts &= self.plan.keeps_documents_apart
        starts[:, 0] = True
        return starts


class _Window:
    """The pools that the present batch lies in."""

    def __init__(
        self, plan: Plan, seed: int, anchor: Anchor, supply: Supply, note: Callable[[str], None]
    ) -> None:
        self._width = plan.context + 1
        self._supply = supply
        self._reports = _Reports(anchor, supply, note, plan.ignored)
        self._coming = samples_from(anchor, plan, seed, self._reports.take)
        self._largest = 0
        self._held = [Samples(anchor.position, [], anchor)]
        self._anchors = deque([anchor], _KEPT_STEPS)

    def reach(self, start: int, stop: int, end: int) -> None:
        """`end` is about where the run will end."""
        held = self._held
        while held[-1].position + len(held[-1].rows) < stop:
            held.append(next(self._coming))
            del held[: self._find(start)]
        del held[: self._find(start)]
        # A run of one epoch should not fetch the start of a second.
        self._largest = max(self._largest, len(held[-1].rows))
        lacking = end - held[-1].position - len(held[-1].rows)
        further = _FAR if lacking > _FAR * self._largest else -(lacking <= 0)
        pools = len({samples.anchor.position for samples in held})
        self._supply.expect(pools, self._reports.totals()[0] + further)
        self._anchors.append(held[0].anchor)
        self._supply.release(self._anchors[0].cursors)

    def around(self, index: int) -> Samples:
        return self._held[self._find(index)]

    def row(self, index: int) -> np.ndarray:
        samples = self.around(index)
        return samples.rows[index - samples.position]

    def padded(self, indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), self._width), TOKEN)
        for row, tokens in zip(rows, map(self.row, indices.tolist()), strict=True):
            row[: len(tokens)] = tokens
        return rows

    def _find(self, index: int) -> int:
        assert index >= self._held[0].position, "a stream cannot go back"
        return bisect.bisect_right(self._held, index, key=lambda samples: samples.position) - 1


class _Reports:
    """Says what the parts have left out, as they are taken."""

    def __init__(
        self, anchor: Anchor, supply: Supply, note: Callable[[str], None], ignored: set[str]
    ) -> None:
        self._cursors = list(anchor.cursors)
        self._supply = supply
        self._note = note
        self._ignored = ignored

    def take(self, lane: int, cursor: Cursor) -> Part:
        part = self._supply.take(lane, cursor)
        before = self.totals()
        self._cursors[lane] = part.after
        epochs, skipped, cut = self.totals()
        if new := sorted(set(part.ignored) - self._ignored):
            self._ignored.update(new)
            self._note(f"ignored: {', '.join(new)}")
        # At the first, the tenth, the hundredth and so on.
        if _digits(skipped) > _digits(before[1]):
            self._note(f"left out {skipped:,} broken record(s) so far, such as {part.first_broken}")
        if _digits(cut) > _digits(before[2]):
            self._note(f"{cut:,} record(s) so far exceed the context and are cut")
        if epochs > before[0] and epochs.bit_count() == 1:
            records = sum(one.records for one in self._cursors)
            self._note(f"the stream has been read {epochs:,} time(s): {records:,} records")
        return part

    def totals(self) -> tuple[int, int, int]:
        """The epochs that all lanes have ended, and the records that were skipped and cut."""
        cursors = self._cursors
        skipped, cut = sum(one.skipped for one in cursors), sum(one.cut for one in cursors)
        return min(one.epoch for one in cursors), skipped, cut


def _digits(count: int) -> int:
    return len(str(count)) if count else 0
