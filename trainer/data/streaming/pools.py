"""Packs the pools of a stream into samples, from any anchor on."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trainer.data.streaming import parts
from trainer.data.streaming.lanes import Plan, shuffled
from trainer.data.streaming.parts import TOKEN, Cursor, Part
from trainer.data.text.corpus import pack_whole_documents
from trainer.utils.errors import InputError


class Anchor(NamedTuple):
    """The start of a pool, from where the stream can go on without anything before it."""

    # The stream position of the pool's first sample.
    position: int
    # How many of the pool's tokens have gone to complete the last sample of the one before.
    lent: int
    cursors: list[Cursor]


class Samples(NamedTuple):
    """Consecutive samples from `position` on, each of up to a context and one `TOKEN`s."""

    position: int
    rows: list[np.ndarray]
    # The latest one at or before `position`.
    anchor: Anchor


def samples_from(
    anchor: Anchor, plan: Plan, seed: int, take: Callable[[int, Cursor], Part]
) -> Iterator[Samples]:
    """Yields the stream's samples without end. `take` gives a lane's part at a cursor."""
    position, lent, _ = anchor
    context = plan.context
    rest = np.zeros(0, TOKEN)
    for cursors, tokens in _pools(anchor.cursors, take):
        if len(rest):
            lent = context - len(rest)
            rest = np.concatenate([rest, tokens[: lent + 1]])
            if len(rest) <= context:
                continue
            yield Samples(position, [rest], anchor)
            position += 1
        anchor = Anchor(position, lent, cursors)
        if plan.packing == "concat":  # Windows overlap by one token, as in `Sequences`.
            starts = range(lent, len(tokens) - context, context)
            rows = [tokens[start : start + context + 1] for start in starts]
            rest = tokens[lent + len(starts) * context :]
        else:
            edges = parts.edges_of(tokens)
            edges = pack_whole_documents(edges, context + 1) if plan.packing == "whole" else edges
            rows = [tokens[a:b][: context + 1] for a, b in itertools.pairwise(edges.tolist())]
        order = shuffled(len(rows), seed, sum(cursor.part for cursor in cursors))
        yield Samples(position, [rows[number] for number in order], anchor)
        position += len(rows)


def _pools(
    cursors: list[Cursor], take: Callable[[int, Cursor], Part]
) -> Iterator[tuple[list[Cursor], np.ndarray]]:
    """Yields the cursors before each pool, and its tokens. No lane begins an epoch early."""
    filled_epoch = min(cursor.epoch for cursor in cursors)
    while (epoch := min(cursor.epoch for cursor in cursors)) <= filled_epoch + 1:
        taken = {n: take(n, cursor) for n, cursor in enumerate(cursors) if cursor.epoch == epoch}
        tokens = np.concatenate([part.tokens for part in taken.values()])
        if len(tokens):
            filled_epoch = epoch
            yield cursors, tokens
        cursors = [taken[n].after if n in taken else cursor for n, cursor in enumerate(cursors)]
    raise InputError("the stream has no records in its next epoch; each pass must start it anew")
