"""A small convolutional classifier. It has no batch norm, so no split of a batch changes it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema.model import CNNConfig
from trainer.data import DataInfo
from trainer.models import output_size
from trainer.models.spec import ModelSpec, declare
from trainer.utils.errors import InputError


class Stage(nn.Module):
    """A 3x3 convolution, max pooling and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """Maps images to feature maps of half the height and width."""
        # Pooling is several times faster channels-last, and before ReLU it gives the same result.
        return F.max_pool2d(self.conv(x).contiguous(memory_format=torch.channels_last), 2).relu()


class CNN(nn.Module):
    """Convolutional stages, followed by one hidden linear layer and the classifier."""

    def __init__(self, config: CNNConfig, shape: list[int], classes: int) -> None:
        super().__init__()
        sizes = [shape[0], *config.channels]
        self.blocks = nn.ModuleList(map(Stage, sizes, sizes[1:]))
        _, height, width = shape
        shrink = 2 ** len(config.channels)  # Each stage halves both sides.
        height //= shrink
        width //= shrink
        if not height or not width:
            raise InputError(f"model.channels={config.channels} pools images of {shape} to nothing")
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = nn.Linear(sizes[-1] * height * width, config.hidden)
        self.head = nn.Linear(config.hidden, classes)
        declare(self, ModelSpec())

    def forward(self, x: Tensor) -> Tensor:
        """Maps images `[batch, channels, height, width]` to logits `[batch, classes]`."""
        for block in self.blocks:
            x = block(x)
        x = self.hidden(self.dropout(x.permute(0, 2, 3, 1).flatten(1))).relu()
        return self.head(self.dropout(x))


def build(config: CNNConfig, info: DataInfo) -> CNN:
    """Builds the CNN for the data's image shape and classes."""
    if info.shape is None or len(info.shape) != 3:
        raise InputError(f"model=cnn needs images [channels, height, width], not {info.shape}")
    return CNN(config, info.shape, output_size("model.classes", config.classes, info.classes))
