"""Reads a user's iterable data set, and finds a place in it again.

A place is never reached on trust. The data set is put into a state from a little before it, and
read up to it, and a digest says whether those were the same samples. If they were not, an earlier
state is tried, and at last the beginning.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainer.data import files
from trainer.data.iterables.copies import Blueprint, in_a_fork, private_copy
from trainer.data.iterables.digests import digest_of
from trainer.data.iterables.states import (
    Echo,
    States,
    forget_loaded,
    has_hidden_buffer,
    has_state,
    is_unseeded,
    load_state,
    parts_of,
)
from trainer.utils.errors import DATA_SET, InputError, blaming
from trainer.utils.seeds import derive_seed, seed_all

# So many samples are read ahead at the beginning, and at least so many confirm a state.
COMPARED = 8
# How long a fork may take longer than this process for the first samples.
_FORK_SECONDS = 5.0
SEED_IT = (
    "seed all that it draws at random (in WebDataset, with shuffle(n, seed=0) or detshuffle), or "
    "have its state_dict hold that"
)
ONLY_NOISE = "If its order is fixed and only its values vary, set checkpoint.check_samples=false"
VARIES = (
    "the data set gives other samples each time that it is read, so a resume would repeat some and "
    f"skip others; {SEED_IT}. {ONLY_NOISE}"
)
_END = object()


class Anchor(NamedTuple):
    """The data set's state after `read` samples, of which `offset` were in the present epoch."""

    read: int
    epoch: int
    offset: int
    digest: int
    state: str | None


class Place(NamedTuple):
    """The point after `taken` samples, with all that it takes to get there again. It is JSON."""

    taken: int
    # Pairs of a number of samples and their digest. The last may be beyond `taken`.
    checks: list[tuple[int, int]]
    anchors: list[Anchor]
    is_reopened: bool


class Cursor:
    """Reads epoch after epoch.

    The global generators are seeded before each sample, so they are the same on all ranks,
    whatever the model has drawn from them.
    """

    # How many samples the data set has given, in all and in this epoch, and their digest.
    _count: int
    _offset: int
    _digest: int
    _epoch: int
    _has_ended: bool
    _next_seed: int
    # Those of them that have not been taken.
    _ahead: deque[Any]
    _anchors: list[Anchor]
    # The digests shortly after the start of some epochs, which show a wrong way early.
    _checks: dict[int, int]
    _echo: Echo | None
    _has_loaded: bool

    def __init__(self, dataset: Any, seed: int, compare: bool = False) -> None:
        """Reads the first samples ahead. With `compare`, a fork reads them too."""
        self._dataset = dataset
        self._seed = seed
        self._blueprint = Blueprint(dataset)
        self.states = States()
        self._has_hidden_buffer = has_hidden_buffer(dataset)
        self._is_reopened = False
        # Called while samples are passed over, which the watchdog would take for a hang.
        self.beat: Callable[[], None] = lambda: None
        # Otherwise the nearest state is trusted, or the number of samples.
        self.is_checked = True
        self._varies = False
        self._has_misled = False
        self._first_digests: list[int] = []
        self._samples: Iterator[Any] | None = None
        self._open(Anchor(0, 0, 0, 0, None))
        self._beginning = Anchor(0, 0, 0, 0, self._take_state(now=True))
        if compare and self._blueprint.is_whole:
            began = time.monotonic()
            with in_a_fork(self._look_ahead) as one, in_a_fork(self._look_ahead) as other:
                digest = self._look_ahead()
                seconds = _FORK_SECONDS + time.monotonic() - began
                # A fork has one thread, so its sums may differ from ours, but not from another's.
                again = one(seconds)
                self._varies = again not in (None, digest) and other(seconds) not in (None, again)
        else:
            self._look_ahead()
        self._varies |= compare and any(map(is_unseeded, parts_of(dataset)))

    def _look_ahead(self) -> int:
        state = self._beginning.state
        self._anchors = [self._beginning] if state and self.states.fits(state) else []
        while self._count < COMPARED and (sample := self._read(next_epoch=False)) is not _END:
            self._ahead.append(sample)
        self.first = list(map(private_copy, list(self._ahead)[:1]))
        self._first_digests = list(map(digest_of, self._ahead))
        self.first_digest = self._digest
        self._start = self.place()
        self._drop_anchor(now=True)
        return self._digest

    def share_room(self, ranks: int) -> None:
        """Keeps only states that so many ranks can each have in a snapshot."""
        self.states.ranks = ranks
        self._anchors = [one for one in self._anchors if self.states.fits(one.state or "")]

    @property
    def obstacle(self) -> str:
        """Why a place can be found only by reading from far back, if that is known."""
        if self._has_hidden_buffer:
            return "the shuffle buffer of `datasets` is not in its state"
        return "its state leads to other samples" if self._has_misled else self.states.obstacle

    @property
    def _taken(self) -> int:
        return self._count - len(self._ahead)

    def take(self, count: int, next_epoch: bool = True) -> list[Any]:
        """The next samples. They are fewer if the data set is empty, or its only epoch ends."""
        if next_epoch:
            self._drop_anchor()
        samples = []
        for _ in range(count):
            sample = self._ahead.popleft() if self._ahead else self._read(next_epoch)
            if sample is _END and self._epoch:
                raise InputError(
                    "the data set is empty the second time; each iter() must start it anew"
                )
            if sample is _END:
                break
            samples.append(sample)
        if self._echo:
            self._echo.check()
        return samples

    def skip(self, count: int) -> None:
        """Passes over the next samples."""
        for done in range(0, count, COMPARED):
            self.take(min(COMPARED, count - done))
            self.beat()

    def _read(self, next_epoch: bool = True) -> Any:
        """The data set's next sample, or `_END`."""
        while True:
            if self._has_ended and not (next_epoch and self._offset):
                return _END
            if self._has_ended:
                self._begin(self._epoch + 1, 0)
                # A state from an epoch's very end may or may not stand for the next one's start.
                self._anchors = [one for one in self._anchors if one.read < self._count]
                self._drop_anchor()
            seed_all(self._next_seed)
            with _users_code():
                if self._samples is None:
                    self._samples = iter(self._dataset)
                sample = next(self._samples, _END)
            if self._has_loaded:
                self._has_loaded = False
                forget_loaded(self._dataset)
            if sample is not _END:
                break
            self._has_ended = True
        self._next_seed = derive_seed(self._seed, "sample", self._epoch, self._offset)
        digest = digest_of(sample)
        if self._echo:
            self._echo.hear(digest, begins_epoch=not self._offset)
        self._digest = digest_of((self._digest, self._epoch, self._offset, digest))
        self._count += 1
        self._offset += 1
        if self._offset == COMPARED:
            self._checks[self._count] = self._digest
        return sample

    def _begin(self, epoch: int, offset: int) -> None:
        self._samples = None  # A generator may set the position as it is closed.
        self._epoch = epoch
        self._offset = offset
        self._has_ended = False
        self._next_seed = derive_seed(self._seed, "epoch", epoch)
        if hasattr(self._dataset, "set_epoch"):
            with _users_code():
                self._dataset.set_epoch(epoch)

    def _open(self, anchor: Anchor) -> None:
        self._begin(anchor.epoch, anchor.offset)
        self._count = anchor.read
        self._digest = anchor.digest
        self._ahead = deque()
        self._anchors = []
        self._checks = {}
        self._echo = Echo(COMPARED, self._first_digests) if anchor.offset else None
        self._has_loaded = bool(anchor.state)
        if anchor.state:
            with _users_code():
                load_state(self._dataset, anchor.state)

    def _take_state(self, now: bool) -> str | None:
        if self._offset and self._has_hidden_buffer:
            return None
        return self.states.take(self._dataset, now)

    def _drop_anchor(self, now: bool = False) -> None:
        is_new = not self._anchors or self._anchors[-1].read < self._count
        if is_new and not self._has_ended and (state := self._take_state(now)):
            self._anchors.append(
                Anchor(self._count, self._epoch, self._offset, self._digest, state)
            )

    def place(self) -> Place:
        """Where it is now. That has the latest state, and the latest from an epoch's start."""
        limit = max(0, min(self._taken, self._count - COMPARED))
        usable = [one for one in self._anchors if one.read <= limit]
        anchors = sorted({*usable[-1:], *[one for one in usable if not one.offset][-1:]})
        self._anchors = anchors + self._anchors[len(usable) :]
        wanted = {COMPARED, *(one.read + COMPARED for one in self._anchors)}
        self._checks = {count: one for count, one in self._checks.items() if count in wanted}
        checks = self._checks | {self._count: self._digest}
        return Place(self._taken, sorted(checks.items()), anchors, self._is_reopened)

    def seek(self, place: Place) -> bool:
        """Goes to `place`, and says whether the samples before it were the same as before."""
        if place.is_reopened:
            self.reopen()
        anchors = [Anchor(*one) for one in place.anchors if has_state(self._dataset)]
        checks = dict(place.checks)
        for _ in self._approaches(place.taken, anchors):
            if self._read_up_to(place.taken, checks):
                self._anchors = sorted({one.read: one for one in self._anchors + anchors}.values())
                self.share_room(self.states.ranks)
                self._checks |= checks if self.is_checked else {}
                return True
        return False

    def _approaches(self, taken: int, anchors: list[Anchor]) -> Iterator[None]:
        """Puts the data set at one point before `taken` after the other, the nearest first."""
        is_untouched = self._taken == 0
        if max((one.read for one in anchors), default=0) <= self._taken <= taken:
            yield
        else:
            is_untouched = False
        for anchor in reversed(anchors):
            if anchor.offset:
                self._open(anchor)
                self._next_seed = derive_seed(self._seed, "sample", anchor.epoch, anchor.offset - 1)
                yield
            self._open(anchor)  # With the epoch's seed, from which iter() may draw its order.
            yield
            if anchor.offset:
                self._has_misled = True
            else:  # Before iter(), a state may still be that of the pass before.
                self._open(anchor._replace(state=None))
                yield
        if is_untouched:
            return
        if self._beginning not in anchors:
            self._open(self._beginning)
            yield
        if self._blueprint.is_whole:  # It may keep its position, or count its epochs by itself.
            self._dataset = self._blueprint.copy()
            self._open(self._beginning._replace(state=None))
            yield

    def _read_up_to(self, taken: int, checks: dict[int, int]) -> bool:
        last = max(checks)
        while True:
            while self._ahead and self._taken < taken:
                self._ahead.popleft()
            if self.is_checked and checks.get(self._count, self._digest) != self._digest:
                return False
            if self._count >= last:
                return self._count == last
            if (sample := self._read()) is _END:
                return False
            self._ahead.append(sample)
            self.beat()

    def rewind(self) -> bool:
        """Goes back to the first sample, or if that fails to the start of some other pass."""
        if not (is_found := self.seek(self._start)):
            self._open(self._beginning)
        return is_found

    def reopen(self) -> None:
        """Begins with a second iter(), as the runs of earlier releases did after their probe."""
        if not self._is_reopened:
            self._is_reopened = True
            self._open(self._beginning._replace(state=None))
            self._beginning = self._beginning._replace(state=self._take_state(now=True))
            self._look_ahead()

    def can_resume(self) -> bool:
        """Before the first `take`: false if it is plain by now that no place can be found again."""
        if not (self._varies and self.is_checked):
            return True
        if self.obstacle:
            return False
        # Its state may hold what it has drawn.
        self.take(COMPARED)
        self.take(COMPARED)
        place = self.place()
        self.take(1)
        is_found = self.seek(place)
        self._open(self._beginning)
        self._look_ahead()
        return is_found


def require_repeatable(dataset: Any) -> None:
    """Refuses a data set without a state that begins differently in two forks. It stays unread."""
    if has_state(dataset) or not (blueprint := Blueprint(dataset)).is_whole:
        return

    def look() -> int:
        return Cursor(blueprint.copy(), 0).first_digest  # `datasets` shares its epoch with forks.

    with in_a_fork(look) as one, in_a_fork(look) as other:
        digests = {one(_FORK_SECONDS), other(_FORK_SECONDS)}
    if len(digests - {None}) > 1:
        raise InputError(VARIES)


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    with blaming(DATA_SET), files.reaching(DATA_SET):
        yield
