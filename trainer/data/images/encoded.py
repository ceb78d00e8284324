"""Reads encoded images by file and offset, for both image folders and tar shards."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from trainer.config.schema.data import ImageFilesConfig
from trainer.data import Data, DataInfo, LoadContext, cache, classes, files, holdout
from trainer.data.broken import BrokenRecord, SkipReport, with_skip_reports
from trainer.data.datasets import MapSource
from trainer.data.files import File
from trainer.data.images import decoding
from trainer.data.images.pixels import ImageTransform, Preprocessing
from trainer.data.progress import ProgressBar
from trainer.data.remote import RemoteFile, ahead
from trainer.data.remote.file import Access
from trainer.data.remote.node_cache import Range
from trainer.utils import urls
from trainer.utils.errors import InputError, Unavailable

SUFFIXES = ("jpg", "jpeg", "jfif", "png", "bmp", "ppm", "pgm", "tif", "tiff", "webp", "gif", "avif")
LIMIT = 1 << 28
ROW = np.dtype([("file", "<i4"), ("label", "<i4"), ("offset", "<i8"), ("size", "<i8")])
_CHECKED_AT_ONCE = 4096


@dataclass(frozen=True)
class ImageIndex:
    """Lists each image's file, offset, size and label, and each file's version.

    It holds arrays, because a DataLoader worker would copy each Python object that it touches.
    """

    paths: np.ndarray
    versions: np.ndarray
    rows: np.ndarray
    # Set for files in a store.
    access: Access | None = None
    sizes: np.ndarray | None = None

    @classmethod
    def of_remote(cls, found: Sequence[RemoteFile], rows: np.ndarray) -> "ImageIndex":
        """The index of the `rows` in files of one store."""
        paths = np.array([os.fsencode(file.source) for file in found])
        versions = np.array([file.version.encode() for file in found])
        return cls(paths, versions, rows, found[0].access, np.array([file.size for file in found]))

    def file(self, number: int) -> File:
        """The file `number`."""
        path = os.fsdecode(self.paths[number])
        if self.access is None or self.sizes is None:
            return Path(path)
        return RemoteFile(
            path, self.access, int(self.sizes[number]), self.versions[number].decode()
        )

    def ranges(self, numbers: np.ndarray, _: int = 0) -> list[Range]:
        """What `decode` reads of a store for these images."""
        return [
            Range(file, offset, offset + size)
            for number, _, offset, size in self.rows[numbers].tolist()
            if isinstance(file := self.file(number), RemoteFile) and size <= LIMIT
        ]

    def where(self, number: int) -> str:
        """Names the image `number` for a message."""
        row = self.rows[number]
        path = str(self.file(row["file"]))
        return f"{path}, the image at byte {row['offset']:,}" if row["offset"] else path

    def decode(self, number: int, background: str | None) -> Image.Image | Tensor:
        """Reads and decodes one image as RGB."""
        file, _, offset, size = self.rows[number].tolist()
        if size > LIMIT:
            raise BrokenRecord("it is larger than 256 MiB, the limit for an image")
        if isinstance(path := self.file(file), RemoteFile):
            return decoding.decode(ahead.read(Range(path, offset, offset + size)), background)
        try:
            with path.open("rb") as stream:
                stream.seek(offset)
                # If the image is a whole file, one more byte shows whether that has grown.
                content = stream.read(size if offset else size + 1)
                modified = os.fstat(stream.fileno()).st_mtime_ns
        except OSError as error:
            raise Unavailable(f"cannot read {self.where(number)}: {error.strerror}") from None
        if len(content) != size or modified != self.versions[file]:
            raise files.changed(path)
        return decoding.decode(content, background)


class _Images:
    """A map-style data set of the transformed images of an index, with their labels."""

    def __init__(self, shared: Preprocessing, index: ImageIndex, training: bool) -> None:
        self.index = index
        self.remote_ranges = index.ranges if index.access else None
        self.background = shared.config.background
        self.pixels = ImageTransform(shared, training, v2.functional.get_size(self._image(0)))

    def __len__(self) -> int:
        return len(self.index.rows)

    def __getitem__(self, number: int) -> tuple[Tensor, int]:
        return self.pixels(self._image(number)), int(self.index.rows["label"][number])

    def _image(self, number: int) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.index.decode(number, self.background)
        except BrokenRecord as error:
            SkipReport(skip=False).add(self.index.where(number), error)


def load(
    config: ImageFilesConfig,
    load_context: LoadContext,
    indices: list[ImageIndex],
    stamps: Any,
    class_count: int,
    skip_reports: list[dict[str, Any]],
) -> Data:
    """Makes `Data` of indexed images.

    `indices` has the index of the training images, and perhaps one for validation.
    """
    shared = Preprocessing(config, load_context)
    if config.skip_broken:
        stamp = xxhash.xxh3_128_hexdigest(repr(stamps).encode())
        checked = [
            _without_broken(config, load_context, index, [stamp, n, config.background])
            for n, index in enumerate(indices)
        ]
        indices = [index for index, _ in checked]
        skip_reports = skip_reports + [summary for _, summaries in checked for summary in summaries]
    train = indices[0]
    if len(indices) > 1:
        val_index = indices[1]
    else:
        labels = train.rows["label"]
        subsets = holdout.divide(len(labels), config.val_fraction, config.val_from, labels)
        train, val_index = (replace(train, rows=train.rows[one.numbers()]) for one in subsets)
    if not len(train.rows):
        raise InputError(f"data.path={urls.public(config.path)} has no sound image")
    images = _Images(shared, train, training=True)
    digest = xxhash.xxh3_128_hexdigest(train.rows["label"].tobytes() + train.rows["size"].tobytes())
    first_image, _ = images[0]
    info = DataInfo(
        digest,
        classes=class_count,
        shape=list(first_image.shape),
        files=_digests(indices[0]),
        pixels=shared.settings(),
    )
    val = MapSource(_Images(shared, val_index, training=False)) if len(val_index.rows) else None
    data = Data(MapSource(images), val, info, targets_per_sample=1, costly=True)
    data.class_counts = classes.count(train.rows["label"], val_index.rows["label"], class_count)
    return with_skip_reports(data, skip_reports)


def _digests(index: ImageIndex) -> dict[str, str]:
    """A digest of the labels and sizes in each tar shard, or in each class's folder."""
    by = index.rows["file" if index.rows["offset"][0] else "label"]
    digests = {}
    for rows in np.split(index.rows, np.flatnonzero(np.diff(by)) + 1):
        path = index.file(rows["file"][0])
        name = path.name if rows["offset"][0] else f"{path.parent.name}/"
        digests[name] = xxhash.xxh3_64_hexdigest(rows["label"].tobytes() + rows["size"].tobytes())
    return digests


def _without_broken(
    config: ImageFilesConfig, load_context: LoadContext, index: ImageIndex, key: Any
) -> tuple[ImageIndex, list[dict[str, Any]]]:
    """Decodes every image once, and returns the index without the broken ones, and summaries.

    They are found beforehand, so that the order of samples does not depend on which rank meets one.
    """
    numbers = range(len(index.rows))
    spans = [
        numbers[start:][:_CHECKED_AT_ONCE]
        for start in range(0, len(numbers) or 1, _CHECKED_AT_ONCE)
    ]

    def fault(number: int) -> BrokenRecord | None:
        try:
            index.decode(number, config.background)
        except BrokenRecord as error:
            return error
        return None

    def write(part: int, _: Path, progress: ProgressBar) -> dict[str, Any]:
        skip_report = SkipReport(skip=True)
        broken = []
        with ThreadPoolExecutor() as pool:
            for number, error in zip(spans[part], pool.map(fault, spans[part]), strict=True):
                progress.advance(1)
                if error:
                    skip_report.add(index.where(number), error)
                    broken.append(number)
        return vars(skip_report) | {"broken": broken}

    entries = [cache.entry(config.cache, "checked", [key, span.start]) for span in spans]
    parts = cache.build(entries, list(map(len, spans)), write, "checking images", load_context.beat)
    broken = [number for _, summary in parts for number in summary["broken"]]
    return replace(index, rows=np.delete(index.rows, broken)), [summary for _, summary in parts]
