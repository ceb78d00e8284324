"""Several sources, interleaved by weight. Each goes through its own epochs."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from trainer.data import Data, DataInfo, Source
from trainer.data.batching.order import SampleOrder
from trainer.data.iterables import IterableSource
from trainer.data.remote import ahead
from trainer.data.streaming.source import StreamSource
from trainer.data.text import tokenizers
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed

# The pattern of sources repeats after this many samples, so a share is exact to 1/PERIOD.
PERIOD = 720_720


class _Concatenated:
    """A `Source` that concatenates several, one after the other."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self._edges = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """Loads the samples at `indices` from their sources."""
        inputs, targets = self._ask(indices, seed, lambda source, *place: source.batch(*place))
        return inputs, targets

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """As `TokenSource.lengths`, if all sources have that."""
        return self._ask(indices, seed, lambda source, own, seed, _: source.lengths(own, seed))

    def document_starts(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """As `TokenSource.document_starts`, if all sources have that."""
        return self._ask(
            indices, seed, lambda source, own, seed, _: source.document_starts(own, seed)
        )

    @property
    def remote_ranges(self) -> ahead.RangesOf | None:
        """What `batch` reads of stores, if any source lies in one."""
        remote = {n: of for n, one in enumerate(self.sources) if (of := ahead.ranges_of(one))}

        def ranges(indices: np.ndarray, seed: int) -> list[Any]:
            owners, positions = self.locate(indices)
            own = {n: self.place(n, positions[owners == n], seed) for n in remote if n in owners}
            return [one for n, place in own.items() for one in remote[n](*place[:2])]

        return ranges if remote else None

    def _ask(self, indices: np.ndarray, seed: int, question: Callable[..., Any]) -> Any:
        """Asks each source about its samples in one go, and joins the answers in their order."""
        owners, positions = self.locate(indices)
        parts = [
            question(self.sources[n], *self.place(n, positions[owners == n], seed))
            for n in np.unique(owners).tolist()
        ]
        order = owners.argsort(kind="stable").argsort()
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)[order]
        return tree_map(lambda *tensors: torch.cat(tensors)[torch.from_numpy(order)], *parts)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and its position there."""
        owners = self._edges.searchsorted(indices, "right") - 1
        return owners, indices - self._edges[owners]

    def place(self, number: int, positions: np.ndarray, seed: int) -> tuple[np.ndarray, int, int]:
        """The arguments of the source's `batch`, for the positions that `locate` gave."""
        return positions, derive_seed(seed, number), int(positions[0])


class _Pattern:
    """The order in which sources take their turns, for one set of weights."""

    def __init__(self, weights: list[float]) -> None:
        shares = np.round(np.cumsum([0, *weights]) / sum(weights) * PERIOD).astype(np.int64)
        self._counts = np.diff(shares)
        if any(weight and not count for weight, count in zip(weights, self._counts, strict=True)):
            raise InputError(f"a weight in data.sources is less than 1/{PERIOD:,} of their sum")
        # A source's turns lie evenly over the period, so every batch has about its share.
        turns = np.concatenate([np.arange(count) for count in self._counts])
        owners = np.repeat(np.arange(len(weights)), self._counts)
        order = ((turns + 0.5) / self._counts[owners]).argsort(kind="stable")
        self._owners = owners[order].astype(np.int32)
        self._turns = turns[order].astype(np.int32)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's source, and how many turns that source has had before it."""
        periods, within = np.divmod(positions, PERIOD)
        owners = self._owners[within]
        return owners, periods * self._counts[owners] + self._turns[within]

    def turns_before(self, position: int) -> list[int]:
        """How many turns each source has had before `position`."""
        periods, within = divmod(position, PERIOD)
        rest = np.bincount(self._owners[:within], minlength=len(self._counts))
        return (periods * self._counts + rest).tolist()


def first_record(weights: dict[str, float]) -> dict[str, Any]:
    """How a mixture stands at the start of a run. A checkpoint stores such a record.

    From the stream's `position` on, the sources have `weights`. Each has `given` so many samples
    before that, and the order of those labels gives each source its seed.
    """
    return {"position": 0, "weights": weights, "given": dict.fromkeys(weights, 0)}


class Mixture(_Concatenated):
    """A `Source` that interleaves several by weight. Its indices are stream positions."""

    def __init__(self, sources: dict[str, Source], weights: dict[str, float]) -> None:
        super().__init__(list(sources.values()))
        self.weights = weights
        self._record = first_record(weights)
        self._pattern = _Pattern(list(weights.values()))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return 0 if streams_in(self) else super().__len__()

    def spans(self, start: int, stop: int) -> dict[str, tuple[int, int]]:
        """Which of its own samples each source gives to the positions `start` to `stop`."""
        owners, positions = self.locate(np.arange(start, stop))
        own = {label: positions[owners == n].tolist() for n, label in enumerate(self.weights)}
        return {label: (one[0], one[-1] + 1) for label, one in own.items() if one}

    def reweigh(
        self, record: dict[str, Any] | None, position: int, changes: dict[str, float]
    ) -> dict[str, Any]:
        """Goes on from `record` at `position`, with `changes` to the sources' own weights.

        Each source continues where it stands, so none repeats or skips a sample. Returns the
        record that holds from now on.
        """
        record = record or first_record(self.weights)
        weights = self.weights | changes
        if weights != record["weights"]:
            before = record["weights"]
            turns = _Pattern(list(before.values())).turns_before(position - record["position"])
            given = record["given"] | {k: 0 for k in weights if k not in record["given"]}
            for label, count in zip(before, turns, strict=True):
                given[label] += count
            record = {"position": position, "weights": weights, "given": given}
        if weights != self._record["weights"]:
            self._pattern = _Pattern(list(weights.values()))
        self._record = record
        return record

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and how many samples that source has given before it."""
        owners, turns = self._pattern.locate(indices - self._record["position"])
        given = np.array([self._record["given"][label] for label in self.weights])
        return owners, given[owners] + turns

    def place(self, number: int, positions: np.ndarray, seed: int) -> tuple[np.ndarray, int, int]:
        """The arguments of the source's `batch`, in that source's own shuffled order."""
        source = self.sources[number]
        label = list(self.weights)[number]
        seed = derive_seed(seed, list(self._record["given"]).index(label))
        first = int(positions[0])
        if isinstance(source, StreamSource):
            return positions, seed, first
        order = SampleOrder(len(source), seed).indices(first, int(positions[-1]) + 1)
        return order[positions - first], seed, first


def streams_in(source: Source) -> dict[str, StreamSource]:
    """The streams of a mixture by their labels, or the source without a label if it is one."""
    sources = {"": source}
    if isinstance(source, Mixture):
        sources = dict(zip(source.weights, source.sources, strict=True))
    return {label: one for label, one in sources.items() if isinstance(one, StreamSource)}


def mix(sources: dict[str, Data], weights: list[float]) -> Data:
    """Combines loaded sources into one `Data`, and refuses sources that do not fit together."""
    loaded = list(sources.values())
    if any(isinstance(data.train, IterableSource) for data in loaded):
        raise InputError("a source of a mixture needs __len__ and __getitem__")
    if any(data.info.processor is not None for data in loaded):
        raise InputError(
            "records with images or audio cannot be a source of a mixture; put all files into "
            "one folder, where records with and without media may mix"
        )
    for what, value in (
        ("tokenizer", lambda info: tokenizers.vocabulary(info.tokenizer)),
        ("shape of a sample", lambda info: info.shape),
        ("number of classes", lambda info: info.classes),
    ):
        known = [(label, value(data.info)) for label, data in sources.items() if value(data.info)]
        if not known:
            continue
        first_label, expected = known[0]
        if odd := next((label for label, found in known if found != expected), None):
            raise InputError(f"data.sources.{first_label} and {odd} differ in their {what}")
    info = DataInfo(
        hashlib.sha256(repr([data.info.fingerprint for data in loaded]).encode()).hexdigest(),
        max(data.info.vocab_size or 0 for data in loaded) or None,
        loaded[0].info.classes,
        loaded[0].info.shape,
        next((data.info.tokenizer for data in loaded if data.info.tokenizer), None),
        {f"{label}: {k}": v for label, data in sources.items() for k, v in data.info.files.items()},
        labels=next((data.info.labels for data in loaded if data.info.labels), None),
        pixels=loaded[0].info.pixels,
        has_chats=any(data.info.has_chats for data in loaded),
    )
    by_class = [data.class_counts for data in loaded if data.class_counts is not None]
    val_sources = [data.val for data in loaded if data.val]
    counts = {d.targets_per_sample for d in loaded}
    tokens = [data.tokens_per_sample or 0 for data in loaded]
    return Data(
        Mixture(
            {label: data.train for label, data in sources.items()},
            dict(zip(sources, weights, strict=True)),
        ),
        _Concatenated(val_sources) if val_sources else None,
        info,
        counts.pop() if len(counts) == 1 else None,
        shuffle=False,
        costly=any(data.costly for data in loaded),
        tokens_per_sample=float(np.average(tokens, weights=weights)) if all(tokens) else None,
        skipped=sum(data.skipped for data in loaded),
        notes=[f"{label}: {note}" for label, data in sources.items() for note in data.notes],
        named_val={
            f"{label}/{name}": source
            for label, data in sources.items()
            for name, source in data.named_val.items()
        },
        is_text=all(data.is_text for data in loaded),
        has_documents=any(data.has_documents for data in loaded),
        class_counts=np.sum(by_class, axis=0) if len(by_class) == len(loaded) else None,
    )
