"""Image files, in a folder for each class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import ImagesConfig
from trainer.data import Data, History, LoadContext, classes, files
from trainer.data.broken import first_few
from trainer.data.images import encoded
from trainer.data.images.encoded import ROW, SUFFIXES, ImageIndex
from trainer.data.remote import RemoteFile, listing
from trainer.data.remote.retry import Missing
from trainer.data.splits import WORDS, by_name
from trainer.utils import urls
from trainer.utils.errors import InputError, Unavailable


@dataclass(eq=False)
class _Listed:
    """An object or a folder in a store's listing. It stands in for a `Path` and a `DirEntry`."""

    path: str
    file: RemoteFile | None = None
    entries: dict[str, "_Listed"] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "_Listed":
        return self.entries.get(name) or _Listed(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_dir(self) -> bool:
        return not self.file


_Folder = Path | _Listed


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


def _splits(config: ImagesConfig, load_context: LoadContext) -> tuple[list[_Folder], list[_Folder]]:
    """The folders that hold the classes' folders, for training and for validation."""
    root = _root("data.path", config.path, config)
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
        val = [_root("data.val_path", config.val_path, config)]
    if train and (others := [name for name in every if root / name not in train + val]):
        load_context.note(
            f"ignored, as neither the training nor the validation split: {first_few(others)}"
        )
    return train or [root], val


def _root(key: str, place: str, config: ImagesConfig) -> _Folder:
    """The folder that `place` names. One in a store is listed whole, here."""
    if not urls.protocol_of(place):
        return Path(urls.as_path(place)).expanduser().absolute()
    remote = listing.at(key, place, config)
    root = _Listed(remote.url)
    for name, file in listing.below(remote, list).items():
        entry = root
        for part in name.split("/"):
            entry = entry.entries.setdefault(part, entry / part)
        entry.file = file
    if not root.entries:
        raise Missing(f"{key}={remote} does not exist")
    return root


def _entries(folder: Any) -> list[Any]:
    """The `DirEntry`s or `_Listed`s in a folder, in name order."""
    found = folder.entries.values() if isinstance(folder, _Listed) else list(os.scandir(folder))
    return sorted((one for one in found if not files.is_stray(one.name)), key=lambda one: one.name)


def _folders(folder: _Folder) -> list[_Folder]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def _images(folder: Any, others: list[str]) -> Iterator[Any]:
    """Yields the images below `folder`, and adds the paths of all other files to `others`."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images(entry, others)
        elif entry.name.rpartition(".")[2].lower() in SUFFIXES:
            yield entry
        else:
            others.append(entry.path)


def _index(
    roots: list[_Folder], numbers: dict[str, int], stamps: Any, load_context: LoadContext
) -> ImageIndex:
    paths: list[bytes] = []
    modified: list[int] = []
    remote: list[RemoteFile] = []
    rows: list[tuple[int, int, int, int]] = []
    for root in roots:
        before = len(rows)
        others = [entry.path for entry in _entries(root) if not entry.is_dir()]
        for folder in _folders(root):
            load_context.beat()
            version = xxhash.xxh3_64()
            for entry in _images(folder, others):
                if isinstance(entry, _Listed) and entry.file:
                    remote.append(entry.file)
                    size, written = entry.file.size, entry.file.version
                    changed = written
                else:
                    status = entry.stat()
                    paths.append(os.fsencode(entry.path))
                    modified.append(status.st_mtime_ns)
                    size, written, changed = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                rows.append((len(rows), numbers[folder.name], 0, size))
                stamps.update(os.fsencode(f"{entry.path} {size} {changed}\0"))
                version.update(f"{written} ".encode())
            load_context.versions[f"an image in {folder}"] = f"@{version.hexdigest()}"
        if len(rows) == before:
            raise InputError(f"{root} has no images in a folder for each class")
        if others:
            shown = first_few([os.path.relpath(path, str(root)) for path in others])
            load_context.note(f"ignored in {root}, as no image in a class's folder: {shown}")
    if remote:
        return ImageIndex.of_remote(remote, np.array(rows, ROW))
    return ImageIndex(np.array(paths), np.array(modified), np.array(rows, ROW))
