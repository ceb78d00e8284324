"""Divides samples of unequal lengths among ranks and passes. All ranks compute the same plan."""

import bisect
import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np

# Rows of unequal lengths are cut into this many passes, if each then has `_FEWEST_TOKENS`.
_LENGTH_GROUPS = 4
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class PassLimits:
    """What one forward pass may take. A sample that is too long by itself gets its own pass."""

    tokens: int
    samples: int | None = None


def plan(
    lengths: np.ndarray, ranks: int, limits: PassLimits, passes: int | None, as_rows: bool
) -> list[list[list[int]]]:
    """For each rank, the samples of each of its passes. All ranks get equally many passes.

    Without a number of `passes`, it takes the fewest that keep to the limits. Samples that run
    `as_rows` cost as much as the longest one of their pass.
    """
    most = limits.samples or len(lengths)
    capacity = max(limits.tokens, int(lengths.max()))
    total = int(lengths.sum())

    def cost(group: list[int]) -> int:
        own = lengths[group]
        return int(own.max(initial=0) * len(own) if as_rows else own.sum())

    fewest = math.ceil(max(total / capacity, len(lengths) / most) / ranks)
    if as_rows and lengths.min() < lengths.max():
        worthwhile = min(total // _FEWEST_TOKENS, len(lengths)) // ranks
        fewest = max(fewest, min(_LENGTH_GROUPS, worthwhile))
    for count in itertools.count(passes or fewest):
        groups = (by_length if as_rows else by_tokens)(lengths, ranks * count, most)
        if passes or max(map(cost, groups)) <= capacity:
            break
    # Ranks wait for each other in each pass, so passes of like cost run side by side.
    groups.sort(key=cost, reverse=True)
    rounds = [groups[first : first + ranks] for first in range(0, len(groups), ranks)]
    rounds[1::2] = [side_by_side[::-1] for side_by_side in rounds[1::2]]
    return [[sorted(side_by_side[rank]) for side_by_side in rounds] for rank in range(ranks)]


def by_tokens(lengths: np.ndarray, count: int, most: int) -> list[list[int]]:
    """Makes `count` groups of up to `most` samples, with sums of lengths that are nearly equal."""
    groups: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]
    for sample in _longest_first(lengths):
        tokens, number = heapq.heappop(with_room)
        groups[number].append(sample)
        if len(groups[number]) < most:
            heapq.heappush(with_room, (tokens + int(lengths[sample]), number))
    return groups


def by_length(lengths: np.ndarray, count: int, most: int) -> list[list[int]]:
    """Makes `count` groups of up to `most` samples of like length, the largest as small as can be.

    A group's size is that of its samples when all are padded to its longest.
    """
    order = _longest_first(lengths)

    def cut(size: int) -> list[list[int]]:
        groups = []
        first = 0
        while first < len(order):
            rows = min(most, max(1, size // max(1, int(lengths[order[first]]))))
            groups.append(order[first : first + rows])
            first += rows
        return groups

    sizes = range(int(lengths.max(initial=0)) * len(order) + 1)
    groups = cut(bisect.bisect_left(sizes, True, key=lambda size: len(cut(size)) <= count))
    return groups + [[] for _ in range(count - len(groups))]


def _longest_first(lengths: np.ndarray) -> list[int]:
    return np.argsort(-lengths, kind="stable").tolist()
