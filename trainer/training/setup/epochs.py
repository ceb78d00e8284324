"""Turns `train.epochs` into a number of steps, once the data's size is known."""

import math
from dataclasses import replace
from typing import Any

from trainer.config.schema import Config
from trainer.data import Data
from trainer.utils.errors import InputError


def with_steps(config: Config, data: Data, parent: dict[str, Any] | None = None) -> Config:
    """`config` with the `train.steps` that its epochs come to.

    A fork counts on from where its `parent` stood, since the batch size may have been another.
    """
    train = config.train
    if not train.epochs:
        return config
    if not data.epoch_size:
        raise InputError(
            "train.epochs needs data with a length, which a stream or a mixture has not; "
            "set train.steps instead"
        )
    step, samples = (parent["step"], parent["samples"]) if parent else (0, 0)
    wanted = math.ceil(round(train.epochs * data.epoch_size, 6))
    steps = train.by_stage.step_reaching(step, wanted - samples)
    config = replace(config, train=replace(train, steps=steps))
    config.check_steps()
    return config
