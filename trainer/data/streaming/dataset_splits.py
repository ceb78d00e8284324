"""A streaming data set of Hugging Face `datasets`, whose shards are its splits."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainer.data import files
from trainer.data.iterables.states import has_hidden_buffer, is_unseeded, parts_of
from trainer.data.remote import retry
from trainer.data.streaming import Reading
from trainer.utils.errors import DATA_SET, FatalError, InputError, blaming, brief

T = TypeVar("T")
# The steps of a pipeline whose shards together have other records than the whole, or never end.
_INDIVISIBLE = ("Skip", "Take", "Step", "Repeat", "Cycling", "RandomlyCycling", "Horizontally")
_REPEATING = ("Repeat", "Cycling", "RandomlyCycling")
# The packages whose errors come from the network, and those whose errors mean a damaged file.
_CLIENTS = ("aiohttp", "aiobotocore", "azure", "botocore", "gcsfs", "httpcore", "httpx")
_READERS = ("datasets", "pyarrow", "pandas")
# How long a record may take beyond `data.retry_seconds`, before the rank counts as hung.
_SLOWEST_RECORD = 60.0


class DatasetSplits:
    """The `Splits` of an `IterableDataset`. `label` is what messages call it."""

    size: int | None = None
    stamp = None

    def __init__(
        self, dataset: Any, label: str, record: type[dict[str, Any]], retry_seconds: float
    ) -> None:
        self._dataset = dataset.with_format(None)
        self._dataset._distributed = None  # `split_dataset_by_node`; the lanes divide it instead.
        self._label = label
        self._retry_seconds = retry_seconds
        self.record = record
        self.digests: dict[str, str] = {}
        self._heard_at = 0.0
        steps = list(parts_of(dataset._ex_iterable))
        if any(map(is_unseeded, steps)):
            raise InputError(
                f"{label} is shuffled or interleaved without a seed, so the run could not resume; "
                "give it one, or leave out shuffle(), since Pitstop shuffles by itself"
            )
        names = [type(step).__name__ for step in steps]
        is_whole = any(name.startswith(_INDIVISIBLE) for name in names) or any(
            getattr(step, "with_indices", False) for step in steps
        )
        try:
            self._count = 1 if is_whole else self._dataset.num_shards
        except RuntimeError as error:
            raise InputError(f"cannot divide {label}: {brief(error)}") from None
        self.can_seek = not has_hidden_buffer(dataset)
        self.repeats = any(name.startswith(_REPEATING) for name in names)

    def __len__(self) -> int:
        return self._count

    def rows(self, number: int, reading: Reading) -> Iterator[tuple[str, Any]]:
        """As `Splits.rows`."""
        dataset = self._dataset
        # Either is a copy, with a state of its own.
        shard = dataset.shard(self._count, number) if self._count > 1 else dataset.with_format(None)
        if self.can_seek:
            reading.tell = lambda: _storable(shard.state_dict())
        if reading.state:
            shard.load_state_dict(reading.state)
        with _explaining(self.name(number)):
            for done, record in enumerate(shard, reading.skip if reading.state else 0):
                self._heard_at = time.monotonic()
                if done >= reading.skip:
                    yield f"{self.name(number)}, row {done + 1}", self.record(record)

    def name(self, number: int) -> str:
        """The data set, with the shard if it has several."""
        return f"{self._label}, shard {number}" if self._count > 1 else self._label

    def require_unchanged(self, number: int) -> None:
        """Its files are hidden from us."""

    def patiently(self, read: Callable[[], T]) -> T:
        """Calls `read` again after an error of the network, and only after such a one."""

        def attempt() -> T | Exception:
            self._heard_at = time.monotonic()
            try:
                return read()
            except Exception as error:
                if _is_of_the_network(error):
                    raise
                return error

        def gets_on() -> bool:
            return time.monotonic() < self._heard_at + self._retry_seconds + _SLOWEST_RECORD

        # No time-out: a replay may be long, and a read that is left behind would go on.
        outcome = retry.persist(attempt, self._label, self._retry_seconds, math.inf, gets_on)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_of_the_network(error):
            raise
        # Arrow raises a bare one for a damaged page.
        is_bare = type(error) is OSError and not error.errno
        if is_bare or type(error).__module__.startswith(_READERS):
            raise InputError(f"cannot read {name}: {brief(error)}") from None
        with blaming(DATA_SET), files.reaching(name):
            raise


def _is_of_the_network(error: BaseException | None) -> bool:
    if error is None or isinstance(error, FatalError):
        return False
    is_a_clients = any(kind.__module__.startswith(_CLIENTS) for kind in type(error).__mro__)
    is_plain = isinstance(error, ConnectionError | TimeoutError)
    return is_a_clients or is_plain or _is_of_the_network(error.__cause__)


def _storable(state: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(json.dumps(state))
    return None
