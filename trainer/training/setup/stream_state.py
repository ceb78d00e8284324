"""Puts the places of users' iterable data sets into checkpoints and snapshots, and finds them."""

from typing import Any

import torch

from trainer.checkpoint.format import ITERABLES
from trainer.checkpoint.saved import SavedState
from trainer.data.iterables.stream import Stream
from trainer.distributed.world import World
from trainer.training.setup.callback_state import read_entries

# A longer record is stored as a tensor, since manifests are read often.
_LONGEST_VALUE = 1 << 18


class StreamState:
    """Saves and restores streams by name. All ranks use it together."""

    def __init__(self, world: World, is_checked: bool) -> None:
        self.world = world
        self._is_checked = is_checked
        self._streams: dict[str, Stream] = {}
        # What has been loaded for streams that are not open yet.
        self._records: dict[str, str] = {}
        self._step = 0
        # The length of each record's tensor. Each change has a snapshot's memory pinned anew.
        self._lengths: dict[str, int] = {}

    @property
    def fixed_by(self) -> str:
        """Why a stream makes the run keep its number of ranks, or an empty string."""
        return next(filter(None, (one.fixed_by for one in self._streams.values())), "")

    def collect(self) -> dict[str, Any]:
        """The records by checkpoint key, the same on every rank, as each node's snapshot needs."""
        return self._stored({name: one.record(self.world) for name, one in self._streams.items()})

    def collect_alone(self) -> dict[str, Any]:
        """What one rank knows of them. It may call this alone, and from any thread."""
        return self._stored({name: one.record_alone() for name, one in self._streams.items()})

    def _stored(self, records: dict[str, str]) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for name, text in (self._records | records).items():
            stored[ITERABLES + name] = text
            if len(text) > _LONGEST_VALUE or name in self._lengths:
                length = max(self._lengths.get(name, 0), 1 << (len(text) - 1).bit_length())
                self._lengths[name] = length
                padded = bytearray(text.ljust(length), "ascii")
                stored[ITERABLES + name] = torch.frombuffer(padded, dtype=torch.uint8)
        return stored

    def read(self, saved: SavedState) -> None:
        """Takes in the records of `saved`, for `open`."""
        self._records = {
            name: record if isinstance(record, str) else record.numpy().tobytes().decode()
            for name, record in read_entries(saved, ITERABLES).items()
        }
        self._step = saved.progress.step

    @property
    def count(self) -> int:
        """How many streams are open or have a record."""
        return len(self._records | self._streams)

    def has(self, name: str) -> bool:
        """Whether a record has been read for that stream."""
        return name in self._records

    def open(self, name: str, stream: Stream, is_under_way: bool = False) -> None:
        """Brings `stream` to its place, and saves it from now on.

        Without a record, one that `is_under_way` has been trained on by an earlier release.
        """
        stream.cursor.is_checked = self._is_checked
        with self.world.sync_errors():
            if record := self._records.pop(name, None):
                stream.resume(record, self._step)
            elif is_under_way:
                stream.resume_unrecorded()
            else:
                stream.begin()
        stream.record(self.world)  # A rescue needs some place of each rank.
        self._streams[name] = stream
