"""Checksums of each block of a folder's files, so that a read checks just what it has read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

FILE = "part.sums"
BLOCK = 8192
SUM = np.dtype("<u4")
_CHUNK = 1024 * BLOCK


def of(content: bytes, seal: int = 0) -> bytes:
    """The checksums of the blocks in `content`, as they are stored for a file with this `seal`."""
    view = memoryview(content)
    sums = [
        (xxhash.xxh3_64_intdigest(view[start : start + BLOCK]) ^ seal) & 0xFFFFFFFF
        for start in range(0, len(content), BLOCK)
    ]
    return b"".join([one.to_bytes(SUM.itemsize, "little") for one in sums])


def compute(
    folder: Path, names: list[str], beat: Callable[[], None]
) -> tuple[bytes, dict[str, list[int]]]:
    """Reads the files, and returns the content of `FILE`, and each one's offset there and seal.

    The seal is a digest of the whole file. With it, a reader notices a file that has been made anew
    with other content, and with checksums that fit that.
    """
    content = bytearray()
    places = {}
    for name in sorted(names):
        sums = bytearray()
        with (folder / name).open("rb") as file:
            while chunk := file.read(_CHUNK):
                sums += of(chunk)
                beat()
        seal = xxhash.xxh32_intdigest(bytes(sums))
        places[name] = [len(content), seal]
        content += (np.frombuffer(sums, SUM) ^ np.uint32(seal)).astype(SUM).tobytes()
    return bytes(content), places
