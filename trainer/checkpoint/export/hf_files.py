"""Writes the files that a folder needs beside the weights for `transformers` to load it."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.export.weights import Adapters
from trainer.checkpoint.format import Manifest
from trainer.config.schema.model import HFModelConfig
from trainer.data import auto_classes, cache, hub
from trainer.data.text import tokenizers
from trainer.models.hf import describe
from trainer.models.hf.notes import PROCESSOR
from trainer.models.hf.settings import untie
from trainer.models.initial import empty_parameters

_SIDE_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def empty_model(config: HFModelConfig, manifest: Manifest) -> Any:
    """The run's model as `transformers` builds it, without adapters or values."""
    with hub.transformers("model.path", config.path) as transformers, empty_parameters():
        auto_class, settings = describe(config, manifest.data, transformers)
        if auto_class == auto_classes.CAUSAL and not manifest.aliases:
            untie(settings)
        model = getattr(transformers, auto_class).from_config(settings, trust_remote_code=False)
    text = model.config.get_text_config()
    if manifest.data.pad_token is not None and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = manifest.data.pad_token
    return model


def adapters(config: HFModelConfig, manifest: Manifest) -> Adapters | None:
    """Describes how to merge the model's LoRA adapters, or returns None if it has none."""
    if not config.lora_rank:
        return None
    model = empty_model(config, manifest)
    transposed = {
        name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"
    }
    return Adapters(config.lora_scale, transposed)


def finish(config: HFModelConfig, manifest: Manifest, weights: Path, dtype: torch.dtype) -> None:
    """Completes the folder around `weights` to what `save_pretrained` would have written."""
    folder = weights.parent
    model = empty_model(config, manifest)
    with hub.transformers("model.path", config.path):
        model.config.dtype = dtype
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        if _saves_other_names(model, weights):
            _save_converted(type(model), weights, dtype)
    source = hub.folder("model.path", config.path, config.revision, hub.DESCRIPTIONS)
    for name in _SIDE_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    _describe_pixels(manifest.config["data"], folder / PROCESSOR)
    save_tokenizer(manifest, folder)


def save_tokenizer(manifest: Manifest, folder: Path) -> None:
    """Writes the run's tokenizer, if it is one of Hugging Face's."""
    state = manifest.data.tokenizer
    tokenizer = tokenizers.restore(state) if state else None
    if isinstance(tokenizer, tokenizers.HFTokenizer):
        tokenizer.library.save_pretrained(folder)


def _describe_pixels(data: dict[str, Any], file: Path) -> None:
    """Makes the model's image processor normalise as the run has."""
    processor = cache.try_read_json(file)
    if processor and "_target_" not in data and {"mean", "std"} <= data.keys():
        for key in ("mean", "std"):
            processor[f"image_{key}"] = (
                data[key] if isinstance(data[key], list) else [data[key]] * 3
            )
        file.write_text(json.dumps(processor | {"do_normalize": True}, indent=2))


def _saves_other_names(model: Any, weights: Path) -> bool:
    """Whether `transformers` would save other tensor names than those in the file `weights`.

    Some models have other names on disk than in memory, such as Mixtral's experts.
    """
    from safetensors import safe_open
    from transformers.core_model_loading import revert_weight_conversion

    with safe_open(weights, "pt") as file:
        written = set(file.keys())
    state = {k: v.to("meta") for k, v in model.state_dict().items() if k in written}
    left_out = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    return set(revert_weight_conversion(model, state)) != written or bool(left_out & written)


def _save_converted(model_class: Any, weights: Path, dtype: torch.dtype) -> None:
    """Rewrites `weights` through `transformers`, which has to hold the whole model for that."""
    loaded = model_class.from_pretrained(weights.parent, dtype=dtype, use_kernels=False)
    # Otherwise it would keep the names that it has just read.
    loaded._weight_conversions = None
    with tempfile.TemporaryDirectory(dir=weights.parent) as scratch:
        loaded.save_pretrained(scratch, max_shard_size=sys.maxsize)
        Path(scratch, weights.name).replace(weights)
