"""Writes the tokenizer and the processors, so that they make of raw inputs what the run did."""

import json
import shutil
from pathlib import Path
from typing import Any

from trainer.data import DataInfo, auto_classes, hub
from trainer.data.media import processor
from trainer.data.text import tokenizers

_IMAGE_PROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
_PROCESSOR_FILES = (_IMAGE_PROCESSOR, _PROCESSOR, "video_preprocessor_config.json")
# What a model's own processor may need, where the run has had no tokenizer.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def write(info: DataInfo, auto_class: str, source: Path, folder: Path) -> None:
    """Writes into `folder` what the run has used, and for the rest the model's own in `source`."""
    if info.processor is not None:
        for name in _PROCESSOR_FILES:  # Those of an earlier export might win over the new ones.
            (folder / name).unlink(missing_ok=True)
        whole = processor.library(source, info.processor)
        whole.save_pretrained(folder)
        _force_prefix(getattr(whole.tokenizer, "prefix_tokens", []), folder)
        return
    for name in _PROCESSOR_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    if info.pixels:
        _describe_pixels(info.pixels, folder)
    if info.tokenizer:
        library = _as_library(tokenizers.restore(info.tokenizer))
    elif any((source / name).is_file() for name in _TOKENIZER_FILES):
        with hub.transformers("model.path", str(source)) as transformers:
            library = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    else:
        return
    if info.pad_token is not None:
        library.pad_token = library.convert_ids_to_tokens(info.pad_token)
        library.padding_side = "right"
    if auto_class in (auto_classes.SEQUENCES, auto_classes.SEQ2SEQ) and info.tokenizer:
        library.model_max_length = (info.shape or [library.model_max_length])[0]
    if not library.chat_template and (source / "chat_template.json").is_file():
        shutil.copyfile(source / "chat_template.json", folder / "chat_template.json")
    library.save_pretrained(folder)


def is_that_of(source: Path, info: DataInfo) -> bool:
    """Whether the run has used the preprocessing of the model in `source`, as it is there."""
    if not (state := info.tokenizer):
        return not info.pixels
    is_speech = info.processor is not None and info.pad_token is not None
    if "path" not in state or info.processor or is_speech:
        return False
    place = hub.folder("data.tokenizer", state["path"], state["revision"] or None, hub.DESCRIPTIONS)
    return place.samefile(source)


def _force_prefix(prefix: list[int], folder: Path) -> None:
    """Makes Whisper's `generate` begin as the run's transcripts did, unless it is told a language.

    It would otherwise guess a language, and continue tokens that the run has never trained on.
    """
    file = folder / "generation_config.json"
    if prefix[1:] and file.is_file():
        stored = json.loads(file.read_bytes())
        # With `_from_model_config`, the library drops the keys that are Whisper's own.
        for key in ("language", "task", "_from_model_config"):
            stored.pop(key, None)
        forced = {"forced_decoder_ids": list(enumerate(prefix))[1:]}
        file.write_text(json.dumps(stored | forced, indent=2) + "\n")


def _as_library(tokenizer: tokenizers.Tokenizer) -> Any:
    """A tokenizer of `transformers` that gives the same tokens."""
    if isinstance(tokenizer, tokenizers.HFTokenizer):
        return tokenizer.library
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    of_bytes = isinstance(tokenizer, tokenizers.ByteTokenizer)
    pieces = {
        f"<0x{token:02X}>" if of_bytes else tokenizer.decode([token]): token
        for token in range(tokenizer.vocab_size)
    }
    core = Tokenizer(models.BPE(pieces, [], byte_fallback=of_bytes))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def _describe_pixels(pixels: dict[str, Any], folder: Path) -> None:
    """Replaces the model's image processor by one that resizes and normalises as the run has."""
    if "pretrained_cfg" in pixels:  # timm's processor reads config.json.
        settings = json.loads((folder / "config.json").read_bytes())
        settings["pretrained_cfg"] |= pixels["pretrained_cfg"]
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        return
    (folder / _IMAGE_PROCESSOR).write_text(json.dumps(pixels, indent=2) + "\n")
    if (whole := folder / _PROCESSOR).is_file():  # Its entry would win over that file.
        changed = json.loads(whole.read_bytes()) | {"image_processor": pixels}
        whole.write_text(json.dumps(changed, indent=2) + "\n")
