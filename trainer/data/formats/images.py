"""Image files, in a folder for each class."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import ImagesConfig
from trainer.data import Data, History, LoadContext, classes, files
from trainer.data.broken import first_few
from trainer.data.images import encoded
from trainer.data.images.encoded import ROW, SUFFIXES, ImageIndex
from trainer.data.splits import WORDS, by_name
from trainer.utils.errors import InputError, Unavailable


def load(config: ImagesConfig, load_context: LoadContext) -> Data:
    """Indexes the image folders. Classes are in the order of their names, or in the model's own."""
    stamps = xxhash.xxh3_128()
    known = History() if config.ignore_class_names else load_context.known_classes
    try:
        splits = [roots for roots in _splits(config, load_context) if roots]
        names = [sorted({f.name for root in roots for f in _folders(root)}) for roots in splits]
        if not names[0]:
            raise InputError(
                f"{splits[0][0]} has no folders; put the images of each class into one"
            )
        trained = classes.resolve(known, names[:1]).labels
        labels, numbers = classes.resolve(replace(known, labels=trained), names)
        if labels != trained:
            odd = min(name for name in names[1] if labels[numbers[name]] not in trained)
            raise InputError(f"the validation images have the class {odd}, and no others do")
        indices = [_index(roots, numbers, stamps, load_context) for roots in splits]
    except OSError as error:
        raise Unavailable(f"cannot read {error.filename}: {error.strerror}") from None
    data = encoded.load(config, load_context, indices, stamps.hexdigest(), len(labels), [])
    data.info.labels = None if config.ignore_class_names else labels
    return data


def _splits(config: ImagesConfig, load_context: LoadContext) -> tuple[list[Path], list[Path]]:
    """The folders that hold the classes' folders, for training and for validation."""
    root = Path(config.path).expanduser().absolute()
    every = [folder.name for folder in _folders(root)]
    named = by_name(every, config.split_names)
    # A class may be called train or test, too. Its folder holds images, and not folders.
    train, val = (
        [root / name for name in named[split] if _folders(root / name)]
        for split in ("train", "val")
    )
    is_plain = config.split_names or any(folder.name.lower() in WORDS["train"] for folder in train)
    if not (val or is_plain or len(train) == len(every)):  # Such as "bullet train".
        train = []
    if not train and val and not config.split_names:
        raise InputError(
            f"{val[0]} is named like a split, beside folders of classes; move those into "
            f"{root / 'train'}, or set data.split_names.train=none if it is a class"
        )
    val = val if train else []
    if config.val_path:
        val = [Path(config.val_path).expanduser().absolute()]
    if train and (others := [name for name in every if root / name not in train + val]):
        load_context.note(
            f"ignored, as neither the training nor the validation split: {first_few(others)}"
        )
    return train or [root], val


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
    roots: list[Path], numbers: dict[str, int], stamps: Any, load_context: LoadContext
) -> ImageIndex:
    paths: list[bytes] = []
    modified: list[int] = []
    rows: list[tuple[int, int, int, int]] = []
    for root in roots:
        before = len(rows)
        others = [entry.path for entry in _entries(root) if not entry.is_dir()]
        for folder in _folders(root):
            load_context.beat()
            first = len(modified)
            for entry in _images(folder, others):
                status = entry.stat()
                rows.append((len(paths), numbers[folder.name], 0, status.st_size))
                paths.append(os.fsencode(entry.path))
                modified.append(status.st_mtime_ns)
                stamps.update(b"%s %d %d\0" % (paths[-1], status.st_size, status.st_ctime_ns))
            load_context.versions[f"an image in {folder}"] = f"@{sum(modified[first:])}"
        if len(rows) == before:
            raise InputError(f"{root} has no images in a folder for each class")
        if others:
            shown = first_few([os.path.relpath(path, root) for path in others])
            load_context.note(f"ignored in {root}, as no image in a class's folder: {shown}")
    return ImageIndex(np.array(paths), np.array(modified), np.array(rows, ROW))
