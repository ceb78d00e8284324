"""Writes the files that a folder needs beside the weights for `transformers` to load it."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.export import preprocessing
from trainer.checkpoint.format import Manifest
from trainer.config.schema.model import HFModelConfig
from trainer.data import DataInfo, auto_classes, hub
from trainer.data.text import tokenizers
from trainer.models.hf import describe
from trainer.models.hf.conversion import as_in_files
from trainer.models.hf.fresh import construct
from trainer.models.hf.settings import PROBLEM_TYPES, untie
from trainer.models.hf.stopping import stop_tokens
from trainer.models.hf.stored import LazyTensor

_GENERATION = "generation_config.json"


class Description:
    """A run's model as `transformers` describes it, with all that the run has changed or learnt."""

    def __init__(self, config: HFModelConfig, manifest: Manifest) -> None:
        self.config = config
        self._info = info = manifest.data
        self._source = hub.folder("model.path", config.path, config.revision, hub.DESCRIPTIONS)
        with hub.transformers("model.path", config.path) as transformers:
            self._transformers = transformers
            self.auto_class, self.settings = describe(config, info, transformers)
            self.builder = auto_classes.builder(config, transformers, self.settings)
            _add_learnt(self.settings, self.auto_class, config, manifest)
            model = self.empty_model()
            stored = _stored_generation(self._source, transformers) if model.can_generate() else {}
        self._generation_changes = stored and _generation_changes(config, info, model, stored)
        self._generation = stored | self._generation_changes

    def empty_model(self) -> Any:
        """The model without adapters or values."""
        auto = getattr(self._transformers, self.builder)
        return construct(auto, copy.deepcopy(self.settings))

    def differs_from_source(self) -> bool:
        """Whether the files in `model.path` would give other settings or other preprocessing."""
        stored = auto_classes.stored_settings(self.config, self._transformers)
        return (
            stored.to_dict() != self.settings.to_dict()
            or bool(self._generation_changes)
            or not preprocessing.is_that_of(self._source, self._info)
        )

    def write(self, folder: Path) -> None:
        """Writes the model's settings, and its preprocessing."""
        self.settings.save_pretrained(folder)
        if self._generation:
            (folder / _GENERATION).write_text(json.dumps(self._generation, indent=2) + "\n")
        self.write_preprocessing(folder)

    def write_preprocessing(self, folder: Path) -> None:
        """Writes the tokenizer and the processors."""
        preprocessing.write(self._info, self.auto_class, self._source, folder)


def _add_learnt(settings: Any, auto_class: str, config: HFModelConfig, manifest: Manifest) -> None:
    """Adds what only the run has shown: an untied head, the padding and a classifier's kind."""
    info = manifest.data
    is_tied = getattr(settings, "tie_word_embeddings", False)
    if is_tied and auto_class == auto_classes.CAUSAL and not manifest.aliases:
        untie(settings)
    text = settings.get_text_config()
    if info.pad_token is not None and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = info.pad_token
    if auto_class in auto_classes.OF_WHOLE_SAMPLES and "problem_type" not in config.options:
        # A manifest that has no record of it may still name the loss.
        loss = manifest.config["task"].get("_target_", "").rpartition(".")[2]
        found = info.problem_type or PROBLEM_TYPES.get(loss)
        settings.problem_type = found or settings.problem_type


def _stored_generation(source: Path, transformers: Any) -> dict[str, Any]:
    """The model's own settings for `generate`, which older files keep in `config.json`."""
    if (source / _GENERATION).is_file():
        return json.loads((source / _GENERATION).read_bytes())
    stored = json.loads((source / "config.json").read_bytes())
    return transformers.GenerationConfig.from_model_config(stored).to_diff_dict()


def _generation_changes(
    config: HFModelConfig, info: DataInfo, model: Any, stored: dict[str, Any]
) -> dict[str, Any]:
    """Makes `generate` follow `model.options`, and stop where the run's samples have ended."""
    known = model.generation_config.to_dict()
    changes = {key: value for key, value in config.options.items() if key in known}
    if not info.tokenizer:
        return changes
    tokenizer = tokenizers.restore(info.tokenizer)
    ends = (stored | changes).get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends or []
    # In another tokenizer than the model's own, these numbers may be ordinary words.
    added = {}
    if isinstance(tokenizer, tokenizers.HFTokenizer):
        added = tokenizer.library.added_tokens_decoder
    wanted = [token for token in ends if token in added or "eos_token_id" in changes]
    wanted += [token for token in stop_tokens(tokenizer) if token not in wanted]
    return changes if wanted == ends else changes | {"eos_token_id": wanted or None}


def as_saved(model: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors that `save_pretrained` would write. Files may differ from memory in form."""
    tensors = dict(tensors)
    for copied, source in model.all_tied_weights_keys.items():
        if copied in tensors and source not in tensors:
            tensors[source] = tensors.pop(copied)
    for name in model._keys_to_ignore_on_save or ():
        tensors.pop(name, None)
    return as_in_files(model, tensors)


def finish(description: Description, model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Completes the folder with the weights to what `save_pretrained` would have written."""
    settings = description.settings
    settings.dtype = dtype
    settings.architectures = [type(model).__name__]
    for one in (settings, settings.get_text_config()):
        vars(one).pop("quantization_config", None)
    description.write(folder)
