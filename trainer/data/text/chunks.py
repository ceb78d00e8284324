"""Cuts long text where a tokenizer would, so that all cores can work on it."""

import re
from collections.abc import Iterable, Iterator

SIZE = 1 << 15
_LONGEST = 1 << 20
# Before a space between two words, or behind a lone line end.
_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")


def chunks(blocks: Iterable[str]) -> Iterator[str]:
    """Regroups blocks of text into chunks of about `SIZE` characters.

    The cuts depend on the text alone, and not on how it was divided into blocks.
    """
    rest = ""
    for block in blocks:
        rest = rest + block
        start = 0
        while len(rest) - start > SIZE:
            boundary = _BOUNDARY.search(rest, start + SIZE, start + _LONGEST)
            if not boundary and len(rest) - start < _LONGEST:
                break
            stop = boundary.start() if boundary else start + _LONGEST
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if rest:
        yield rest
