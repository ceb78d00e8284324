"""torchvision's classification data sets."""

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
from trainer.data import Data, DataInfo, LoadContext, Source
from trainer.data.datasets import MapSource
from trainer.data.images import idx
from trainer.data.images.pixels import ImageTransform
from trainer.utils.errors import InputError, suggest


class _Split:
    """A data set whose images become normalised tensors."""

    def __init__(
        self,
        dataset: Any,
        config: TorchvisionDataConfig,
        training: bool,
        subset: np.ndarray | None = None,
    ) -> None:
        """`subset` holds the indices of the samples to take, if not all."""
        self.dataset = dataset
        self.subset = subset
        first = v2.functional.to_image(dataset[0][0])
        grey = isinstance(dataset, _Arrays) or _all_grey(dataset)
        self.pixels = ImageTransform(config, training, first.shape[-2:], grey)

    def __len__(self) -> int:
        return len(self.dataset if self.subset is None else self.subset)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.dataset[index if self.subset is None else int(self.subset[index])]
        return self.pixels(image), int(label)


class _Arrays:
    """A data set of greyscale images and their labels, held in memory."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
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
        images = self.split.pixels.normalise(torch.from_numpy(arrays.data[indices]).unsqueeze(1))
        return images, torch.from_numpy(arrays.targets[indices]).long()


def load(config: TorchvisionDataConfig, load_context: LoadContext) -> Data:
    """Opens a torchvision data set. If it has no validation split, a tenth is held out."""
    whole = _open(config, config.train_split)
    train = _Split(whole, config, training=True)
    val = None
    if config.val_split and not _has_splits(config):
        load_context.note(
            f"{config.dataset} has no split {config.val_split}, so a tenth of it is held out"
        )
        held_out = np.arange(len(whole)) % 10 == 9
        train = _Split(whole, config, training=True, subset=np.flatnonzero(~held_out))
        val = _Split(whole, config, training=False, subset=np.flatnonzero(held_out))
    elif config.val_split:
        val = _Split(_open(config, config.val_split), config, training=False)
    labels = _labels(train.dataset)
    names = getattr(train.dataset, "classes", None)
    if val and (others := getattr(val.dataset, "classes", None)) != names:
        odd = min(set(names or ()) ^ set(others or ()), default="their order")
        raise InputError(
            f"the splits {config.train_split} and {config.val_split} differ in their classes "
            f"({odd}), so their labels would not mean the same; give both the same classes"
        )
    if names:
        classes = len(names)
    elif len(labels):
        classes = int(labels.max()) + 1
    else:
        classes = None
    digest = hashlib.sha256(str(len(train)).encode() + labels.tobytes())
    if isinstance(pixels := getattr(train.dataset, "data", None), np.ndarray):
        digest.update(np.ascontiguousarray(pixels).data)
    first_image, _ = train[0]
    info = DataInfo(digest.hexdigest(), classes=classes, shape=list(first_image.shape))
    costly = not isinstance(pixels, np.ndarray | Tensor)
    return Data(
        _source(train), _source(val) if val else None, info, targets_per_sample=1, costly=costly
    )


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
    plain = isinstance(split.dataset, _Arrays) and not split.pixels.steps and split.subset is None
    return _WholeBatches(split) if plain else MapSource(split)


def _open(config: TorchvisionDataConfig, split: str) -> Any:
    name = config.dataset
    root = Path(config.path).expanduser()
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
    return _Arrays(*idx.read_split(root, name, split))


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
