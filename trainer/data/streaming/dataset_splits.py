"""A streaming data set of Hugging Face `datasets`, whose shards are its splits."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainer.data.remote import retry
from trainer.data.streaming import Reading
from trainer.data.waiting import still_waiting
from trainer.utils.errors import DATA_SET, FatalError, InputError, blaming, brief

T = TypeVar("T")
# The steps of a pipeline whose shards together have other records than the whole, or never end.
_INDIVISIBLE = ("Skip", "Take", "Step", "Repeat", "Cycling", "RandomlyCycling", "Horizontally")
# Those that hold records which `state_dict` leaves out.
_BUFFERED = ("BufferShuffled",)
# The packages whose errors come from the network, though they are no `OSError`s.
_CLIENTS = ("aiohttp", "aiobotocore", "azure", "botocore", "gcsfs", "httpcore", "httpx")
_LONGEST_READ = 1800.0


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
        steps = [type(step).__name__ for step in _steps(dataset._ex_iterable)]
        is_divisible = not any(step.startswith(_INDIVISIBLE) for step in steps)
        self._count = self._dataset.num_shards if is_divisible else 1
        self.can_seek = not any(step.startswith(_BUFFERED) for step in steps)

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
        for done, record in zip(itertools.count(reading.skip if reading.state else 0), shard):
            if done >= reading.skip:
                yield f"{self.name(number)}, row {done + 1}", self.record(record)
            else:
                still_waiting()

    def name(self, number: int) -> str:
        """The data set, with the shard if it has several."""
        return f"{self._label}, shard {number}" if self._count > 1 else self._label

    def require_unchanged(self, number: int) -> None:
        """Its files are hidden from us."""

    def patiently(self, read: Callable[[], T]) -> T:
        """Calls `read` again after an error of the network, and only after such a one."""

        def attempt() -> T | Exception:
            try:
                return read()
            except Exception as error:
                if isinstance(error, OSError) or type(error).__module__.startswith(_CLIENTS):
                    raise
                return error

        outcome = retry.persist(attempt, self._label, self._retry_seconds, _LONGEST_READ)
        if not isinstance(outcome, Exception):
            return outcome
        is_theirs = type(outcome).__module__.startswith(("datasets", "pyarrow", "pandas", "json"))
        if is_theirs and not isinstance(outcome, FatalError):
            raise InputError(f"cannot read {self._label}: {brief(outcome)}")
        with blaming(DATA_SET):
            raise outcome


def _steps(step: Any) -> Iterator[Any]:
    yield step
    inner = (
        [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    )
    for one in inner:
        yield from _steps(one)


def _storable(state: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(json.dumps(state))
    return None
