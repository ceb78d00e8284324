"""torchvision's classification data sets."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets
from torchvision.transforms import v2

from trainer.config.schema.data import TorchvisionDataConfig
from trainer.config.targets import parameters
from trainer.data import Data, DataInfo, LoadContext, Source, classes, holdout
from trainer.data.broken import BrokenRecord
from trainer.data.datasets import MapSource
from trainer.data.images import decoding, idx
from trainer.data.images.pixels import ImageTransform, Preprocessing
from trainer.utils import urls
from trainer.utils.errors import InputError, suggest


class _Split:
    """A data set whose images become normalised tensors."""

    def __init__(
        self, dataset: Any, shared: Preprocessing, training: bool, subset: holdout.Subset
    ) -> None:
        self.dataset = dataset
        self.subset = subset
        first = v2.functional.to_image(dataset[0][0])
        self.pixels = ImageTransform(shared, training, first.shape[-2:])
        # The model's number for each of the data set's, if they differ.
        self.renumbering: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.dataset[int(self.subset[index])]
        return self.pixels(image), int(self.renumbered(label))

    def renumbered(self, labels: Any) -> Any:
        """The data set's labels as the model numbers them."""
        return labels if self.renumbering is None else self.renumbering[labels]

    def labels(self) -> np.ndarray:
        """The class of each sample, or nothing if the data set does not list them."""
        labels = _labels(self.dataset)
        return self.renumbered(labels[self.subset.numbers()]) if len(labels) else labels


class _Arrays:
    """A data set of greyscale images and their labels, held in memory."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, names: list[str]) -> None:
        self.classes = names
        self.data = images
        self.targets = labels

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.data[index, None]), self.targets[index]


class _WholeBatches:
    """A `Source` that indexes arrays a batch at a time, if no image needs a transform."""

    def __init__(self, split: _Split) -> None:
        self.split = split

    def __len__(self) -> int:
        return len(self.split)

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Tensor, Tensor]:
        """The normalised images and the labels at `indices`."""
        arrays = self.split.dataset
        indices = self.split.subset[indices]
        images = self.split.pixels.normalise(torch.from_numpy(arrays.data[indices]).unsqueeze(1))
        return images, torch.from_numpy(self.split.renumbered(arrays.targets[indices])).long()


def load(config: TorchvisionDataConfig, load_context: LoadContext) -> Data:
    """Opens a torchvision data set. If it has no validation split, a tenth is held out."""
    whole = _open(config, config.train_split)
    shared = Preprocessing(config, load_context, isinstance(whole, _Arrays) or _all_grey(whole))
    labels = _labels(whole)
    trained = holdout.Subset.whole(len(whole))
    val = None
    if config.val_split and not _has_splits(config):
        load_context.note(
            f"{config.dataset} has no split {config.val_split}, so a tenth of it is held out"
        )
        trained, held = holdout.divide(
            len(whole), 0.1, config.val_from, labels if len(labels) else None
        )
        val = _Split(whole, shared, False, held) if len(held) else None
    elif config.val_split:
        other = _open(config, config.val_split)
        val = _Split(other, shared, False, holdout.Subset.whole(len(other)))
    train = _Split(whole, shared, True, trained)
    names = _number_classes(config, load_context, [train, val] if val else [train])
    count = len(names or getattr(whole, "classes", None) or ()) or None
    if not count and len(labels):
        count = int(labels.max()) + 1
    digest = hashlib.sha256(str(len(train)).encode() + train.renumbered(labels).tobytes())
    if isinstance(pixels := getattr(whole, "data", None), np.ndarray):
        digest.update(np.ascontiguousarray(pixels).data)
    first_image, _ = train[0]
    info = DataInfo(digest.hexdigest(), classes=count, shape=list(first_image.shape))
    info.labels = names
    info.pixels = shared.settings()
    costly = not isinstance(pixels, np.ndarray | Tensor) or bool(shared.processor)
    data = Data(
        _source(train), _source(val) if val else None, info, targets_per_sample=1, costly=costly
    )
    if count and len(labels):
        data.class_counts = classes.count(
            train.labels(), val.labels() if val else labels[:0], count
        )
    return data


def _number_classes(
    config: TorchvisionDataConfig, load_context: LoadContext, splits: list[_Split]
) -> list[str] | None:
    """Renumbers the splits' classes by their names, and returns those, if they have any."""
    declared: list[Any] = [getattr(split.dataset, "classes", None) for split in splits]
    if config.ignore_class_names or not all(map(classes.are_distinct, declared)):
        if declared[0] != declared[-1]:
            raise InputError(
                f"the splits {config.train_split} and {config.val_split} differ in their classes, "
                "so their labels would not mean the same; give both the same classes"
            )
        return None
    known = load_context.known_classes
    found = classes.resolve_numbered(known, declared)
    if odd := set(found.labels) - set(classes.resolve_numbered(known, declared[:1]).labels):
        raise InputError(
            f"the splits {config.train_split} and {config.val_split} differ in their classes: "
            f"no training image has {min(odd)}; add some, or remove that class"
        )
    for split, names in zip(splits, declared, strict=True):
        numbers = [found.numbers[name] for name in names]
        split.renumbering = None if numbers == list(range(len(names))) else np.array(numbers)
    return found.labels


def _has_splits(config: TorchvisionDataConfig) -> bool:
    """Whether asking for the validation split would give other samples than for training."""
    factory = getattr(datasets, config.dataset)
    accepted = parameters(factory)
    if split_arguments := accepted.keys() & {"split", "train"}:
        return bool(split_arguments - config.options.keys())
    # Each of these reads whatever is in its folder. Others would download all of it into each.
    by_folder = issubclass(factory, datasets.DatasetFolder) and "download" not in accepted
    return by_folder and "root" not in config.options


def _source(split: _Split) -> Source:
    plain = isinstance(split.dataset, _Arrays) and split.pixels.only_normalises
    return _WholeBatches(split) if plain else MapSource(split)


def _open(config: TorchvisionDataConfig, split: str) -> Any:
    name = config.dataset
    if urls.protocol_of(config.path):
        raise InputError(
            f"data=torchvision reads only folders, and not data.path={urls.public(config.path)}; "
            "copy the files, or use data=images or data=webdataset"
        )
    root = Path(urls.as_path(config.path)).expanduser()
    if name not in datasets.__all__:
        raise InputError(f"data.dataset={name} is not known; {suggest(name, datasets.__all__)}")
    if not config.download and not root.is_dir():
        raise InputError(f"data.path={config.path} is not a folder")
    factory = getattr(datasets, name)
    accepted = parameters(factory)
    arguments: dict[str, Any] = {"root": str(root)} if "root" in accepted else {}
    if "split" in accepted and "split" not in config.options:
        arguments["split"] = split
    elif "train" in accepted or "split" in accepted:
        if split not in ("train", "test"):
            raise InputError(f"{name} has the splits train and test, not {split}")
        arguments["train"] = split == "train"
    elif "root" in accepted and (_has_splits(config) or (root / split).is_dir()):
        arguments["root"] = str(root / split)
    if config.background != "none" and "loader" in accepted:
        arguments["loader"] = functools.partial(_read, config.background)
    if config.download:
        arguments["download"] = True
    try:
        if name not in idx.DATASETS:
            return factory(**arguments | config.options)
        if config.download:
            factory(**arguments)
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        reason = str(error).replace("download=True", "data.download=true")
        raise InputError(f"cannot open {name} ({split}) in {config.path}: {reason}") from None
    return _Arrays(*idx.read_split(root, name, split), factory.classes)


def _read(background: str | None, path: str | Path) -> Any:
    """Loads an image file. torchvision's loader drops transparency, depth and EXIF's rotation."""
    try:
        return decoding.decode(Path(path).read_bytes(), background)
    except BrokenRecord as error:
        raise InputError(f"{path}: {error}") from None


def _labels(dataset: Any) -> np.ndarray:
    for name in ("targets", "labels", "_labels"):
        if (labels := getattr(dataset, name, None)) is not None:
            return np.asarray(labels)
    return np.zeros(0)


def _all_grey(dataset: Any) -> bool:
    """Whether every image is greyscale.

    Sets of image files mix greyscale and colour, so only arrays can be known to be grey.
    """
    return getattr(getattr(dataset, "data", None), "ndim", None) == 3
