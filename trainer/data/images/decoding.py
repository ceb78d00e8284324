"""Decodes an image as a viewer shows it: upright, in RGB and on a background."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageOps
from torch import Tensor

from trainer.data.broken import BrokenRecord
from trainer.utils.errors import InputError

# Pillow would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "AVIF")


def decode(content: bytes, background: str | None) -> Image.Image | Tensor:
    """The result is an 8-bit PIL image, or a tensor, whose floats go from 0 to 1."""
    with opened(io.BytesIO(content)) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":
            return _deep_grey(image, stored.format, background)
        return flattened(image, background)


@contextlib.contextmanager
def opened(stream: IO[bytes]) -> Iterator[Image.Image]:
    """The image, of which only the header is read. A fault in the block is a `BrokenRecord`."""
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise BrokenRecord("it is a TIFF of several pages, and a sample is one image")
        yield image
    except (BrokenRecord, InputError):
        raise
    except Image.UnidentifiedImageError:
        raise BrokenRecord("it is not an image") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise BrokenRecord(f"it cannot be decoded ({error})") from None


def flattened(image: Image.Image, background: str | None) -> Image.Image:
    """The image in RGB, with `data.background` showing through where it is transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    if background == "none":
        return image.convert("RGB")
    shown = Image.new("RGB", image.size, colour(background))
    shown.paste(image, mask=image)
    if _is_blank(shown) and not _is_blank(image):
        raise BrokenRecord(
            f"it has transparency, and nothing of it shows on {background or 'white'} "
            "(data.background names another colour, or is none to ignore transparency)"
        )
    return shown


def colour(background: str | None) -> Any:
    """The red, green and blue of `data.background`."""
    try:
        return ImageColor.getcolor(background or "white", "RGB")
    except ValueError:
        raise InputError(
            f"data.background={background} is no colour; use one such as black or '#808080'"
        ) from None


def _is_blank(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


def _deep_grey(image: Image.Image, kind: str | None, background: str | None) -> Tensor:
    """Converts a greyscale image of more than 8 bits to a tensor that keeps every level.

    The image's type has to tell which value is white.
    """
    values = torch.from_numpy(np.asarray(image).astype(np.float32)).expand(3, -1, -1)
    if image.mode == "I" and kind == "TIFF":
        raise BrokenRecord(
            "its pixels are signed or 32-bit integers, which do not say what is white "
            "(save it with 8 or 16 unsigned bits, or as floats from 0 to 1)"
        )
    if "transparency" in image.info and background != "none":
        behind = 257 * torch.tensor(colour(background)).view(3, 1, 1)
        values = values.where(values != image.info["transparency"], behind)
    if image.mode != "F":
        if not (values % 257).any():  # A picture of 8 bits, saved with 16.
            return (values / 257).to(torch.uint8)
        values = values / 65535
    if not 0 <= values.min() <= values.max() <= 1:
        raise BrokenRecord(
            f"its pixels are floats from {values.min():g} to {values.max():g}, not 0 to 1"
        )
    return values
