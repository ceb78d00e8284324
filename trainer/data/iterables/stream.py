"""A user's iterable data set as all ranks read it, in our loop or in a script's."""

import json
from collections import deque
from typing import Any

from trainer.data.iterables.cursor import ONLY_NOISE, SEED_IT, VARIES, Cursor, Place
from trainer.distributed.world import World
from trainer.utils.errors import InputError

_OWN_SHARDS = "each rank reads its own shard of the data set"
_MAY_SHARD = "one rank cannot tell whether more would each read their own shard of the data set"
_START_ANEW = "start a new run from these weights with train.init_from"


class Stream:
    """Reads this rank's copy, and keeps its place after the last batch that was trained on.

    If all copies begin alike they are one stream, of which each rank reads every sample.
    """

    def __init__(self, cursor: Cursor, rank: int, digests: list[int]) -> None:
        """`digests` has that of the first samples of each data-parallel rank, such as `rank`."""
        self.cursor = cursor
        self._rank = rank
        self._ranks = len(digests)
        self.is_shared = len(set(digests)) == 1
        cursor.share_room(1 if self.is_shared else self._ranks)
        # Whether several ranks have been seen to read the same.
        self._is_portable = self.is_shared and self._ranks > 1
        # The position in the run's data up to which it has been read.
        self.stop = 0
        # Such positions with their places: this rank's, and as last heard of, each rank's.
        self._trained = (0, cursor.place())
        self._loaded: deque[tuple[int, Place]] = deque()
        self._all: list[tuple[int, Place]] = []
        self._has_moved = True

    @property
    def fixed_by(self) -> str:
        """Why the run has to keep its number of ranks, or an empty string."""
        return "" if self._is_portable else _MAY_SHARD if self.is_shared else _OWN_SHARDS

    def take(self, start: int, size: int, share: int) -> list[Any]:
        """What this rank reads for the batch of `size` at `start`: all, or else its `share`."""
        if start < self.stop:
            self._rewind()
        if self.is_shared:
            self.cursor.skip(start - self.stop)
        else:
            self.cursor.skip((start - self.stop) // size * share)
        samples = self.cursor.take(size if self.is_shared else share)
        self.stop = start + size
        self._loaded.append((self.stop, self.cursor.place()))
        return samples

    def _rewind(self) -> None:
        if not self.cursor.rewind():
            raise InputError(VARIES)
        self._settle(0)

    def _settle(self, stop: int) -> None:
        self.stop = stop
        self._trained = (stop, self.cursor.place())
        self._loaded.clear()
        self._has_moved = True

    def trained(self, stop: int) -> None:
        """Hears that the batches up to the position `stop` have been trained on."""
        while self._loaded and self._loaded[0][0] <= stop:
            self._trained = self._loaded.popleft()
            self._has_moved = True

    def record(self, world: World) -> str:
        """Where all ranks are, as the same text on each. They call it together."""
        has_moved, self._has_moved = self._has_moved, False
        if has_moved and self.is_shared:
            self._all = [world.broadcast_object(self._trained)]
        elif has_moved:
            by_rank = dict(world.all_gather_object((self._rank, self._trained)))
            self._all = [by_rank[rank] for rank in range(self._ranks)]
        return self._text(self._all)

    def record_alone(self) -> str:
        """The same without the others, whose places are those of the last `record`."""
        places = list(self._all)
        places[0 if self.is_shared else self._rank] = self._trained
        return self._text(places)

    def _text(self, places: list[tuple[int, Place]]) -> str:
        return json.dumps({"is_portable": self._is_portable, "places": places})

    def begin(self) -> None:
        """Refuses, before any training, a data set that could never be resumed."""
        self._rewind()
        if not self.cursor.can_resume():
            raise InputError(VARIES)
        self._settle(0)

    def resume_unrecorded(self) -> None:
        """Prepares for a state of an earlier release, whose position `take` will read up to."""
        self._rewind()
        self.cursor.reopen()
        self.begin()

    def resume(self, text: str, step: int) -> None:
        """Goes to the place in a `record` of that step, or refuses to."""
        record = json.loads(text)
        places = record["places"]
        if not step:  # Nothing has been trained on, so any ranks can begin.
            return self.begin()
        if len(places) != (1 if self.is_shared else self._ranks):
            raise InputError(f"cannot resume from step {step}: {self._other_ranks(record)}")
        stop, place = places[0 if self.is_shared else self._rank]
        if not self.cursor.seek(Place(*place)):
            raise InputError(
                f"cannot resume from step {step}: the data set does not give the samples that it "
                "gave before, so some would be repeated and others skipped. If it has changed, "
                f"restore it. Otherwise {SEED_IT}, and {_START_ANEW}. {ONLY_NOISE}"
            )
        self._is_portable |= record["is_portable"]
        return self._settle(stop)

    def _other_ranks(self, record: dict[str, Any]) -> str:
        if record["is_portable"]:
            return f"{_OWN_SHARDS}, and all read the same before; restore that, or {_START_ANEW}"
        ranks = len(record["places"])
        return (
            f"{_OWN_SHARDS}, and the positions of {ranks} data-parallel rank(s) cannot be carried "
            f"to {self._ranks}; launch it on {ranks}, or {_START_ANEW}"
        )
