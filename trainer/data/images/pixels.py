"""Turns a decoded image into a model's input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from trainer.config.schema.data import PixelsConfig
from trainer.config.targets import instantiate_nested
from trainer.data import LoadContext
from trainer.data.images import decoding, processor
from trainer.utils.errors import InputError


class Preprocessing:
    """What both splits of a data set share: the size, the channels and the model's processor."""

    def __init__(self, config: PixelsConfig, load_context: LoadContext, grey: bool = False) -> None:
        """`grey` says that all images are."""
        head = None if config.ignore_processor else load_context.head
        self.config = config
        self.adds_channels = bool(grey and head and head.channels != 1)
        grey = head.channels == 1 if head else grey
        self.channels = 1 if grey else 3
        self.mean, self.std = (
            _per_channel(key, value, grey)
            for key, value in zip(("mean", "std"), config.normalisation, strict=True)
        )
        if config.background != "none":
            decoding.colour(config.background)
        self.side = config.image_size or (head.image_size if head else None)
        self.processor = processor.of_model(config, load_context)
        self._is_for_transformers = bool(load_context.head)

    def settings(self) -> dict[str, Any] | None:
        """`DataInfo.pixels`."""
        if self.processor:
            return self.processor.settings()
        if self._is_for_transformers:
            return self.config.as_processor(self.side, self.channels)
        return None


class ImageTransform:
    """Resizes, augments and normalises one image, as the config says."""

    def __init__(self, shared: Preprocessing, training: bool, size: Any) -> None:
        """`size` is the height and width of the first image."""
        self.shared = shared
        config = shared.config
        square = [shared.side] * 2 if shared.side else None
        self.target = shared.processor.size if shared.processor else square
        self.steps = _augmentations(config, self.target, size) if training else []
        # The user's transforms replace the resizing that the user's size asks for.
        self._steps_resize = bool(self.steps and config.image_size)
        side = shared.side
        self._resizing = [v2.Resize(side), v2.CenterCrop(side)] if side else []

    @property
    def only_normalises(self) -> bool:
        """Whether `normalise` does all that there is to do."""
        shared = self.shared
        return not (self.steps or self._resizing or shared.processor or shared.adds_channels)

    def __call__(self, image: Any) -> Tensor:
        shared = self.shared
        if hasattr(image, "convert"):
            image = image.convert("L" if shared.channels == 1 else "RGB")
        image = v2.functional.to_image(image)
        if len(image) != shared.channels:
            image = v2.functional.to_image(image[:1].expand(shared.channels, -1, -1))
        image = _apply(self.steps, image)
        is_sized = self._steps_resize or bool(self.steps and list(image.shape[1:]) == self.target)
        if shared.processor:
            return shared.processor(image.as_subclass(Tensor), resize=not is_sized)
        image = image if is_sized else _apply(self._resizing, image)
        return self.normalise(image.as_subclass(Tensor))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Scales integer pixels to [0, 1], and then applies the mean and standard deviation."""
        unit = pixels.float() if pixels.is_floating_point() else pixels.float().div_(255)
        return (unit - self.shared.mean).div_(self.shared.std)


def _apply(steps: list[Callable[..., Any]], image: Any) -> Any:
    for step in steps:
        try:
            image = step(image)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{type(step).__name__} fails on an image: {error}") from None
    return image


def _per_channel(key: str, value: float | list[float], grey: bool) -> Tensor:
    values = torch.tensor(value).reshape(-1, 1, 1)
    if len(values) != 1 and (grey or len(values) != 3):
        raise InputError(f"data.{key}={value} must be one number, or three for colour images")
    return values


def _augmentations(config: PixelsConfig, target: Any, size: Any) -> list[Callable[..., Any]]:
    if config.transforms:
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
    if not config.augment:
        return []
    crop = v2.RandomResizedCrop(target) if target else v2.RandomCrop(size, padding=min(size) // 8)
    return [crop, v2.RandomHorizontalFlip()]
