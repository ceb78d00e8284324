"""Image files, in a folder for each class."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import ImagesConfig
from trainer.data import Data, LoadContext, files
from trainer.data.broken import first_few
from trainer.data.images import encoded
from trainer.data.images.encoded import ROW, SUFFIXES, ImageIndex
from trainer.utils.errors import InputError, Unavailable


def load(config: ImagesConfig, load_context: LoadContext) -> Data:
    """Indexes the image folders. Classes are in the order of their names, or in the model's own."""
    stamps = xxhash.xxh3_128()
    try:
        train, val = _splits(config, load_context)
        if not (names := [folder.name for folder in _folders(train)]):
            raise InputError(f"{train} has no folders; put the images of each class into one")
        names = load_context.head.classes_for(set(names)) if load_context.head else names
        classes = {name: label for label, name in enumerate(names)}
        indices = [
            _index(folder, classes, stamps, load_context) for folder in (train, val) if folder
        ]
    except OSError as error:
        raise Unavailable(f"cannot read {error.filename}: {error.strerror}") from None
    data = encoded.load(config, load_context, indices, stamps.hexdigest(), len(names), [])
    data.info.labels = names
    return data


def _splits(config: ImagesConfig, load_context: LoadContext) -> tuple[Path, Path | None]:
    root = Path(config.path).expanduser().absolute()
    named = {folder.name.lower(): folder for folder in _folders(root)}
    # A class may be called train, too.
    if "train" not in named or not _folders(named["train"]):
        named = {}
    val = next((named[name] for name in (*files.VALIDATION_NAMES, "test") if name in named), None)
    if config.val_path:
        val = Path(config.val_path).expanduser().absolute()
    train = named.get("train", root)
    if others := [folder.name for folder in named.values() if folder not in (train, val)]:
        load_context.note(
            f"ignored, as neither the training nor the validation split: {first_few(others)}"
        )
    return train, val


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        found = [entry for entry in entries if not files.is_stray(entry.name)]
    return sorted(found, key=lambda entry: entry.name)


def _folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _images(folder: Path | str, others: list[str]) -> Iterator[os.DirEntry[str]]:
    """Yields the images below `folder`, and adds the paths of all other files to `others`."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images(entry.path, others)
        elif entry.name.rpartition(".")[2].lower() in SUFFIXES:
            yield entry
        else:
            others.append(entry.path)


def _index(
    root: Path, classes: dict[str, int], stamps: Any, load_context: LoadContext
) -> ImageIndex:
    paths: list[bytes] = []
    rows = []
    others = [entry.path for entry in _entries(root) if not entry.is_dir()]
    for folder in _folders(root):
        if folder.name not in classes:
            raise InputError(f"{folder} is a class that the training images do not have")
        load_context.beat()
        for entry in _images(folder, others):
            status = entry.stat()
            rows.append((len(paths), classes[folder.name], 0, status.st_size))
            paths.append(os.fsencode(entry.path))
            stamps.update(b"%s %d %d\0" % (paths[-1], status.st_size, status.st_ctime_ns))
    if not rows:
        raise InputError(f"{root} has no images in a folder for each class")
    if others:
        shown = first_few([os.path.relpath(path, root) for path in others])
        load_context.note(f"ignored in {root}, as no image in a class's folder: {shown}")
    return ImageIndex(np.array(paths), np.array(rows, ROW))
