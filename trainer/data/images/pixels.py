"""Turns a decoded image into a model's input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from trainer.config.schema.data import PixelsConfig
from trainer.config.targets import instantiate_nested
from trainer.utils.errors import InputError


class ImageTransform:
    """Resizes, augments and normalises one image, as the config says."""

    def __init__(self, config: PixelsConfig, training: bool, size: Any, grey: bool = False) -> None:
        """`size` is the height and width of the first image."""
        self.grey = grey
        self.mean = _per_channel("mean", config.mean, grey)
        self.std = _per_channel("std", config.std, grey)
        self.steps = _steps(config, training, size)

    def __call__(self, image: Any) -> Tensor:
        if hasattr(image, "convert"):
            image = image.convert("L" if self.grey else "RGB")
        image = v2.functional.to_image(image)
        for step in self.steps:
            try:
                image = step(image)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"{type(step).__name__} fails on an image: {error}") from None
        return self.normalise(image.as_subclass(Tensor))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Scales integer pixels to [0, 1], and then applies the mean and standard deviation."""
        unit = pixels.float() if pixels.is_floating_point() else pixels.float().div_(255)
        return (unit - self.mean).div_(self.std)


def _per_channel(key: str, value: float | list[float], grey: bool) -> Tensor:
    values = torch.tensor(value).reshape(-1, 1, 1)
    if len(values) != 1 and (grey or len(values) != 3):
        raise InputError(f"data.{key}={value} must be one number, or three for colour images")
    return values


def _steps(config: PixelsConfig, training: bool, size: Any) -> list[Callable[..., Any]]:
    side = config.image_size
    if training and config.transforms:
        steps = instantiate_nested("data.transforms", config.transforms)
        if not all(map(callable, steps)):
            raise InputError("each of data.transforms needs a _target_ that makes a transform")
        for step in (inner for outer in steps for inner in getattr(outer, "transforms", [outer])):
            if (name := type(step).__name__) in ("ToTensor", "PILToTensor", "Normalize"):
                raise InputError(
                    f"remove {name} from data.transforms: they get tensors, and data.mean and "
                    "data.std normalise afterwards, also for validation"
                )
        return steps
    if not (training and config.augment):
        return [v2.Resize(side), v2.CenterCrop(side)] if side else []
    crop = v2.RandomResizedCrop(side) if side else v2.RandomCrop(size, padding=min(size) // 8)
    return [crop, v2.RandomHorizontalFlip()]
