"""Tells from a token file's content where its tokens lie, and whether it is whole."""

import math
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainer.data import files
from trainer.data.files import File
from trainer.data.remote import listing
from trainer.utils.errors import InputError, Unavailable

_START = 4096
_LLMC = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NUMPY_KEYS = (b"'descr'", b"'fortran_order'", b"'shape'")
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer",
    b"PK\3\4": "a zip archive",
    b"PAR1\x15": "Parquet",
    b"\x1f\x8b\x08\0": "gzipped",
    b"\x1f\x8b\x08\x08": "gzipped",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
}


class _Damaged(Exception):
    """Says what is wrong with a token file. `examine` adds the file's name."""


def examine(path: File, dtype: str = "auto", listed: Mapping[str, File] = {}) -> tuple[str, int]:
    """The dtype and the offset of a file's tokens. It reads only headers, and checks the size.

    `dtype` is that of a file which has no header. `listed` has the files that are known, by URL.
    """
    size = files.size(path)
    try:
        with files.open_binary(path, _START) as file:
            start = file.read(_START)
            if index := _sibling(path, ".idx", listed):
                found, offset, count = _megatron(index)
            # Dolma names its files .npy and writes no header, so the name says nothing.
            elif start[1:6] == b"NUMPY" or any(key in start[:128] for key in _NUMPY_KEYS):
                found, offset, count = _numpy(file)
            else:
                found, offset, count = _llmc(start, size) or _headerless(start, size, dtype)
    except _Damaged as damage:
        raise InputError(f"{path} {damage}") from None
    if (expected := offset + count * np.dtype(found).itemsize) != size:
        raise InputError(
            f"{path} is cut short or damaged: it has {size:,} bytes, "
            f"and its {'index' if index else 'header'} promises {expected:,}"
        )
    if not count:
        raise InputError(f"{path} is empty")
    return np.dtype(found).str, offset


def data_file(path: File, listed: Mapping[str, File]) -> File:
    """The file that holds the tokens: `path`, or for Megatron's `.idx` the `.bin` beside it."""
    if path.suffix.lower() != ".idx":
        return path
    if found := _sibling(path, ".bin", listed):
        return found
    raise InputError(f"{path} is an index, and has no .bin beside it")


def _sibling(path: File, suffix: str, listed: Mapping[str, File]) -> File | None:
    suffixes = (suffix, suffix.upper())
    if isinstance(path, Path):
        return next(filter(Path.is_file, map(path.with_suffix, suffixes)), None)
    places = [path.parent / (path.name.removesuffix(path.suffix) + one) for one in suffixes]
    known = (listed[place.url] for place in places if place.url in listed)
    return next(known, None) or listing.lookup(places[0])


def _llmc(start: bytes, size: int) -> tuple[str, int, int] | None:
    """The dtype, offset and count of the tokens in an llm.c file, or None if it is not one."""
    magic, version, count = struct.unpack("<3I", start[:12].ljust(12, b"\0"))
    if (magic, version) in _LLMC:
        return _LLMC[magic, version], _LLMC_HEADER, count
    padded = size > _LLMC_HEADER and not any(start[12:_LLMC_HEADER]) and any(start[:12])
    counted = version in (1, 7) and size - _LLMC_HEADER in (2 * count, 4 * count)
    known_magic = any(magic == known for known, _ in _LLMC)
    if padded or counted or known_magic:
        raise _Damaged(f"has a damaged or unknown llm.c header: magic {magic}, version {version}")
    return None


def _headerless(start: bytes, size: int, dtype: str) -> tuple[str, int, int]:
    """The dtype, offset and count of the tokens in a file without a header."""
    if kind := next((kind for magic, kind in _FOREIGN.items() if start.startswith(magic)), None):
        raise _Damaged(f"is {kind}, and not a token file")
    found = np.dtype("uint16" if dtype == "auto" else dtype).newbyteorder("<")
    if size % found.itemsize:
        raise _Damaged(f"is cut short or damaged: {size:,} bytes are no whole number of {found}")
    if dtype == "auto" and len(start) >= 256:
        low, high = np.frombuffer(start, "<u2", len(start) // 4 * 2).reshape(-1, 2).T
        if high.max() < 4 and low.max() >= 4:
            wide = "uint32" if low[1::2].any() else "int64"
            raise _Damaged(f"has no header and looks like {wide}; set data.dtype")
    return found.str, 0, size // found.itemsize


def _numpy(file: BinaryIO) -> tuple[str, int, int]:
    """The dtype, offset and count of the tokens in a NumPy file."""
    file.seek(0)
    formats = np.lib.format
    readers = {(1, 0): formats.read_array_header_1_0, (2, 0): formats.read_array_header_2_0}
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = readers[formats.read_magic(file)](file)
    except (OSError, Unavailable):
        raise
    except Exception:  # NumPy hands the header to Python's parser, which has many errors.
        raise _Damaged("has a damaged NumPy header") from None
    if dtype.kind not in "iu" or (fortran and len(shape) > 1):
        order = " by columns" if fortran else ""
        raise _Damaged(f"holds {dtype}{order}; tokens are integers, row by row")
    return dtype.str, file.tell(), math.prod(shape)


def _megatron(index: File) -> tuple[str, int, int]:
    """The dtype, offset and count of the tokens that a Megatron index describes."""
    with files.open_binary(index, _MEGATRON.size) as file:
        header = file.read(_MEGATRON.size).ljust(_MEGATRON.size, b"\0")
        magic, version, code, sequences, documents = _MEGATRON.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise _Damaged(f"has an index with a damaged or unknown header: {index.name}")
        if not sequences or file.seek(0, 2) != _MEGATRON.size + 12 * sequences + 8 * documents:
            raise _Damaged(f"has an index that is empty, cut short or damaged: {index.name}")

        def number(place: int, size: int) -> int:
            file.seek(_MEGATRON.size + place)
            return int.from_bytes(file.read(size), "little")

        last_length = number(4 * sequences - 4, 4)
        last_offset = number(12 * sequences - 8, 8)
        itemsize = np.dtype(_MEGATRON_TYPES[code]).itemsize
        if number(4 * sequences, 8) or last_offset % itemsize:
            raise _Damaged(f"has an index with damaged offsets: {index.name}")
    return _MEGATRON_TYPES[code], 0, last_offset // itemsize + last_length
