"""What a user should be told about a Hugging Face model before it trains."""

from typing import Any

from trainer.config.schema.model import HFModelConfig
from trainer.data.broken import first_few
from trainer.models.spec import spec_of


def about(model: Any, config: HFModelConfig) -> list[str]:
    """Lines for the console, on weights that start afresh."""
    new = spec_of(model).new_weights
    return [f"{config.path} has no weights for {first_few(new)}; they are new"] if new else []
