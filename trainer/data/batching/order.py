"""The one global order of samples, computed for any position in constant time and memory."""

import functools

import numpy as np

from trainer.utils.seeds import derive_seed

_BLOCK = 4096
_ROUNDS = 8


class SampleOrder:
    """An endless stream of epochs, each its own permutation of `range(size)`."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The samples at stream positions `start` to `stop`."""
        parts = []
        while start < stop:
            epoch, offset = divmod(start, self.size)
            block, within = divmod(offset, _BLOCK)
            parts.append(_block(self.size, self.seed, epoch, block)[within : within + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)


@functools.lru_cache(maxsize=128)
def _block(size: int, seed: int, epoch: int, block: int) -> np.ndarray:
    """Computes one block of an epoch's permutation.

    A Feistel network permutes a power of two, and results past `size` go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, "order", epoch, index)) for index in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half
        right = values[pending] & mask
        for key in keys:
            mixed = left ^ (_mix(right + key) & mask)
            left = right
            right = mixed
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class EvenSubset:
    """A fixed subset of `count` of `size` samples, one from each of `count` equal stretches."""

    def __init__(self, size: int, count: int) -> None:
        edges = np.arange(count + 1) * (size / count)
        edges = edges.round().astype(np.int64)
        # Taking each stretch's first could pick a single class, if the classes take turns.
        draws = np.random.RandomState(0).random_sample(count)
        self._indices = edges[:-1] + (draws * np.diff(edges)).astype(np.int64)

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The samples at positions `start` to `stop` of the subset."""
        return self._indices[start:stop]
