"""The IDX files of MNIST and its kin. torchvision reads only its own layout, and only unpacked."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from trainer.utils.errors import InputError

DATASETS = ("MNIST", "FashionMNIST", "KMNIST")
_PREFIXES = {"train": "train", "test": "t10k"}
_MAX_BYTES = 1 << 30


def read_split(root: Path, dataset: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Reads `train` or `test` as images `[n, height, width]` and labels `[n]`, both uint8."""
    images = _read(_find(root, dataset, f"{_PREFIXES[split]}-images-idx3-ubyte"), dimensions=3)
    labels = _read(_find(root, dataset, f"{_PREFIXES[split]}-labels-idx1-ubyte"), dimensions=1)
    if len(images) != len(labels) or not len(images):
        raise InputError(f"{root} has {len(images)} {split} images and {len(labels)} labels")
    return images, labels


def _find(root: Path, dataset: str, name: str) -> Path:
    for folder in (root / dataset / "raw", root / "raw", root):
        for file in sorted(folder.iterdir()) if folder.is_dir() else []:
            # Some unpackers turn the dash before "idx" into a dot.
            if file.name.lower().removesuffix(".gz").replace(".", "-") == name and file.is_file():
                return file
    raise InputError(
        f"data.path={root} has no {name} or {name}.gz; add data.download=true to fetch {dataset}"
    )


def _read(file: Path, dimensions: int) -> np.ndarray:
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise InputError(f"{file} is not an IDX file of bytes in {dimensions} dimensions")
            size = math.prod(shape)
            if size > _MAX_BYTES:
                raise InputError(f"{file} claims more than 1 GiB, the limit for an IDX file")
            body = stream.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"{file} is damaged or unreadable: {error}") from None
    if len(body) != size:
        raise InputError(f"{file} is damaged: its length does not fit its header's shape {shape}")
    return np.frombuffer(body, dtype=np.uint8).reshape(shape)
