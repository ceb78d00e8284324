"""What a user should be told about a Hugging Face model before it trains."""

from typing import Any

import numpy as np

from trainer.config.schema.data import DataConfig, PixelsConfig
from trainer.config.schema.model import HFModelConfig
from trainer.data import cache, hub
from trainer.data.broken import first_few
from trainer.models.spec import spec_of

PROCESSOR = "preprocessor_config.json"


def about(model: Any, config: HFModelConfig, data: DataConfig) -> list[str]:
    """Lines for the console: on weights that start afresh, and on images unlike pretraining's."""
    notes = []
    if new := spec_of(model).new_weights:
        notes.append(f"{config.path} has no weights for {first_few(new)}; they are new")
    if isinstance(data, PixelsConfig) and config.pretrained:
        folder = hub.folder("model.path", config.path, config.revision, hub.DESCRIPTIONS)
        processor = cache.try_read_json(folder / PROCESSOR) or {}
        theirs = {
            "mean": processor.get("image_mean"),
            "std": processor.get("image_std"),
            "image_size": getattr(model.config, "image_size", None),
        }
        others = [
            f"data.{key}={str(value).replace(' ', '')}"
            for key, value in theirs.items()
            if value and not np.allclose(value, getattr(data, key) or 0)
        ]
        if others:
            notes.append(
                f"{config.path} was pretrained on other images; {' '.join(others)} match it"
            )
    return notes
