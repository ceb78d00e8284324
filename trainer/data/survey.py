"""Looks into each of many files once, and keeps what it has found in the cache."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainer.data import cache, files
from trainer.data.files import File
from trainer.data.progress import ProgressBar
from trainer.data.remote import RemoteFile, listing
from trainer.data.remote.stores import IN_FLIGHT
from trainer.data.text.stream import FileArray

# What is found in one file: a value that JSON can hold, and any bytes.
Finding = tuple[Any, bytes]
_CONTENT = "content"


def of_each(
    found: Sequence[File],
    look: Callable[[int], Finding],
    folder: str | None,
    key: list[Any],
    title: str,
    beat: Callable[[], None],
) -> list[Finding]:
    """Calls `look` with the number of each file, unless the cache in `folder` has its finding.

    The ranks divide the files. Remote ones go in groups, whose requests are in flight together.
    `key` has the entries' kind, and then all else that the findings depend on.
    """
    if not found:
        return []
    width = IN_FLIGHT if isinstance(found[0], RemoteFile) else 1
    groups = [range(len(found))[first : first + width] for first in range(0, len(found), width)]

    def write(number: int, part: Path, _: ProgressBar) -> dict[str, Any]:
        values, contents = zip(*listing.in_parallel(look, groups[number]), strict=True)
        (part / _CONTENT).write_bytes(b"".join(contents))
        return {"values": values, "edges": [0, *itertools.accumulate(map(len, contents))]}

    stamps = ([files.stamp(found[number]) for number in group] for group in groups)
    entries = [cache.entry(folder, key[0], [stamp, key]) for stamp in stamps]
    sizes = [sum(files.size(found[number]) for number in group) for group in groups]
    findings: list[Finding] = []
    for part in cache.build(entries, sizes, write, title, beat):
        content = FileArray.cached(part, _CONTENT, "u1").read()
        spans = itertools.starmap(slice, itertools.pairwise(part[1]["edges"]))
        findings += zip(part[1]["values"], (content[s].tobytes() for s in spans), strict=True)
    return findings
