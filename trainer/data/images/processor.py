"""Prepares images with a Hugging Face model's own image processor."""

import json
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from trainer.config.schema.data import PixelsConfig
from trainer.data import LoadContext, hub
from trainer.utils.errors import InputError

_FILES = ("preprocessor_config.json", "processor_config.json")
_REMEDY = "set data.ignore_processor=true, with data.image_size, data.mean and data.std"


class Processor:
    """An image processor of `transformers` that gives images of one `size`."""

    def __init__(self, library: Any, channels: int) -> None:
        self.library = library
        self.channels = channels
        tall, wide = (self(torch.zeros(channels, *sides).byte()) for sides in [(9, 6), (6, 9)])
        # None if the size follows the image's.
        self.size = list(tall.shape[1:]) if tall.shape == wide.shape else None

    def __call__(self, pixels: Tensor, resize: bool = True) -> Tensor:
        """Prepares one image of bytes, or of floats from 0 to 1."""
        options = {} if resize else {"do_resize": False, "do_center_crop": False}
        pixels = pixels * 255 if pixels.is_floating_point() else pixels
        inputs = self.library(
            pixels,
            input_data_format="channels_first",
            return_tensors="pt",
            **options,
        )
        if list(inputs) != ["pixel_values"]:
            raise InputError(f"the model's image processor gives {', '.join(inputs)}; {_REMEDY}")
        return inputs["pixel_values"][0].float()

    def settings(self) -> dict[str, Any]:
        """Its `preprocessor_config.json`."""
        return json.loads(self.library.to_json_string())


class _TimmProcessor(Processor):
    """timm's takes no arguments, and its settings are the `pretrained_cfg` of `config.json`."""

    def __call__(self, pixels: Tensor, resize: bool = True) -> Tensor:
        if resize:  # As in a pipeline, Pillow does the resizing.
            image = pixels if pixels.is_floating_point() else functional.to_pil_image(pixels)
            return self.library(image)["pixel_values"][0]
        config = self.library.data_config
        unit = functional.to_dtype(pixels, scale=True)
        return functional.normalize(unit, config["mean"], config["std"])

    def settings(self) -> dict[str, Any]:
        """What `pretrained_cfg` has to be updated with."""
        return {"pretrained_cfg": json.loads(json.dumps(self.library.data_config))}


def of_model(config: PixelsConfig, load_context: LoadContext) -> Processor | None:
    """The model's processor if it has one, with the changes that the config's keys ask for."""
    head = load_context.head
    name = load_context.tokenizer  # The model's path.
    if not head or not name or config.ignore_processor:
        return None
    folder = hub.folder("model.path", name, load_context.revision, hub.DESCRIPTIONS)
    if not head.is_timm and not any((folder / file).is_file() for file in _FILES):
        return None
    channels = 1 if head.channels == 1 else 3
    with hub.transformers("model.path", name) as transformers:
        library = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        side = config.image_size or (head.image_size if head.image_size_is_chosen else None)
        given: dict[str, Any] = {
            key: value if isinstance(value, list) else [value] * channels
            for key in ("mean", "std")
            if (value := getattr(config, key)) is not None
        }
        if hasattr(library, "data_config"):
            given |= {"input_size": [channels, side, side]} if side else {}
            return _TimmProcessor(type(library)(library.data_config | given), channels)
        changes = {f"image_{key}": value for key, value in given.items()}
        if changes and not getattr(library, "do_normalize", False):
            raise InputError(f"the model's image processor does not normalise; {_REMEDY}")
        processor = _changed(Processor(library, channels), changes)
        return _resized(processor, side) if side else processor


def _changed(processor: Processor, changes: dict[str, Any]) -> Processor:
    if not changes:
        return processor
    library = type(processor.library).from_dict(processor.settings() | changes)
    return Processor(library, processor.channels)


def _resized(processor: Processor, side: int) -> Processor:
    """Scales the processor's sizes, so that it goes on cropping or stretching as it does."""
    if processor.size == [side, side]:
        return processor
    square = {"height": side, "width": side}
    changes: dict[str, Any] = {"do_resize": True, "size": {"shortest_edge": side}}
    changes |= {"do_center_crop": True, "crop_size": square}
    if processor.size:
        height, width = processor.size
        changes = {
            name: {
                key: round(length * side / (width if key == "width" else height))
                for key, length in sizes.items()
            }
            for name in ("size", "crop_size")
            if (sizes := processor.settings().get(name))
        }
    resized = _changed(processor, changes)
    if resized.size != [side, side]:
        raise InputError(f"the model's image processor gives no squares of {side}; {_REMEDY}")
    return resized
