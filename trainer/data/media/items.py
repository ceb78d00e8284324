"""Finds, measures and decodes one image or one clip of audio, however a record has given it."""

import base64
import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from trainer.data import files
from trainer.data.broken import BrokenRecord
from trainer.data.files import File
from trainer.data.images import decoding
from trainer.utils import extras, urls

IMAGE = "image"
AUDIO = "audio"

# A file, or the content of one.
Item = File | bytes
# Enough for most headers, so that measuring a remote item takes one request.
_BUFFER = 1 << 14


def path_in(value: Any) -> str | None:
    """The path that a record's value names, unless it brings the content itself."""
    if isinstance(value, dict) and not value.get("bytes") and value.get("array") is None:
        value = value.get("path") or value.get("url")
    is_path = isinstance(value, str) and not value.startswith("data:")
    return value.removeprefix("file://") if is_path else None


class Places(NamedTuple):
    """Where the relative paths of a table may begin."""

    folders: list[File]
    # What the first folder has of the table's media, if it lies in a store.
    remote: Mapping[str, File]

    def locate(self, name: str) -> File | None:
        """The file of this name in the first folder that has one."""
        local = (folder for folder in self.folders if isinstance(folder, Path))
        paths = (folder / os.path.expanduser(name) for folder in local)  # noqa: PTH111
        return self.remote.get(name) or next(filter(os.path.isfile, paths), None)


def item_of(kind: str, value: Any, places: Places) -> Item:
    """What a record's value stands for: a path, a data URL, bytes, or what `datasets` stores."""
    if (name := path_in(value)) is not None:
        if "://" in name:
            raise BrokenRecord(
                f"the {kind} {urls.public(name)} is a URL; give its path below data.media_root"
            )
        if file := places.locate(name):
            return file
        where = " or ".join(dict.fromkeys(map(str, places.folders)))
        hint = "" if name.startswith("/") else f" in {where} (data.media_root names the folder)"
        raise BrokenRecord(f"the {kind} {name[:200]} does not exist{hint}")
    encoded = io.BytesIO()
    try:
        match value:
            case {"array": samples, "sampling_rate": int(rate)} if samples is not None:
                _soundfile().write(encoded, np.float32(samples).T, rate, "FLOAT", format="AU")
            case Image.Image():
                value.save(encoded, "TIFF", compression="tiff_deflate")
            case bytes(content) | {"bytes": bytes(content)}:
                return content
            case str(text) | {"bytes": str(text)} | {"url": str(text)}:
                return base64.b64decode(text.rpartition(",")[2])
            case _:
                raise TypeError("give a path, bytes, or an array with its sampling_rate")
    except (TypeError, ValueError, RuntimeError) as error:
        raise BrokenRecord(f"an {kind} cannot be read: {error}") from None
    return encoded.getvalue()


def measure(kind: str, item: Item, rate: int) -> tuple[int, ...]:
    """An image's width and height, or a clip's samples at `rate`. It reads only the header."""
    with _opened(kind, item) as stream:
        if kind == AUDIO:
            with _sound(stream) as sound:
                return (round(sound.frames * rate / sound.samplerate),)
        with decoding.opened(stream) as image:
            # For a PNG, `getexif` would decode the pixels.
            tags = image.getexif() if "exif" in image.info else {}
            is_turned = tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size[::-1] if is_turned else image.size


def decode(kind: str, item: Item, rate: int) -> Any:
    """An upright RGB image on white, or the samples of one channel at `rate`."""
    with _opened(kind, item) as stream:
        if kind == IMAGE:
            from torchvision.transforms.v2.functional import to_pil_image  # A slow import.

            image = decoding.decode(stream.read(), None)
            return to_pil_image(image) if isinstance(image, Tensor) else image
        with _sound(stream) as sound:
            samples = sound.read(dtype="float32", always_2d=True).mean(1)
        if not np.isfinite(samples).all():
            raise BrokenRecord("it has samples that are not finite")
        return extras.require("soxr", "audio").resample(samples, sound.samplerate, rate)


def name(kind: str, item: Item) -> str:
    """What a message about a record calls the item."""
    return f"its {kind}" if isinstance(item, bytes) else f"the {kind} {item}"


def blank(kind: str, size: tuple[int, ...]) -> Any:
    """A white image or a silent clip, of a size as `measure` gives it."""
    return np.zeros(size, np.float32) if kind == AUDIO else Image.new("RGB", size, "white")  # type: ignore[arg-type]


@contextlib.contextmanager
def _opened(kind: str, item: Item) -> Iterator[Any]:
    """The item as a stream. A fault in the block gets its name."""
    try:
        with _stream(kind, item) as stream:
            yield stream
    except BrokenRecord as error:
        raise BrokenRecord(f"{name(kind, item)} is broken: {error}") from None


def _stream(kind: str, item: Item) -> contextlib.AbstractContextManager[Any]:
    if isinstance(item, bytes):
        return io.BytesIO(item)
    if kind == AUDIO and not isinstance(item, Path):  # libsndfile swallows the errors of a read.
        return io.BytesIO(item.read(0, item.size))
    return files.open_binary(item, _BUFFER)


@contextlib.contextmanager
def _sound(stream: Any) -> Iterator[Any]:
    try:
        with _soundfile().SoundFile(stream) as sound:
            if not sound.frames:
                raise BrokenRecord("it is empty")
            yield sound
    except _soundfile().LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise BrokenRecord(f"it is no sound WAV, FLAC, Ogg or MP3 file ({reason})") from None


def _soundfile() -> Any:
    return extras.require("soundfile", "audio")
