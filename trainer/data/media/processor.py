"""A model's processor, which knows how a chat is written and how media become tensors."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from trainer.data import hub
from trainer.data.broken import BrokenRecord
from trainer.data.media import items
from trainer.data.media.items import AUDIO, IMAGE
from trainer.data.text.tokenizers import HFTokenizer
from trainer.utils.errors import InputError, brief, suggest

FILES = ("preprocessor_config.json", "processor_config.json")
_EXTRACTORS = ("audio_processor", "feature_extractor")
# Private-use characters. They hold the places of media in a message, which thus stays one text.
MARKS = {IMAGE: "\U000f0002", AUDIO: "\U000f0003"}
_KINDS = {mark: kind for kind, mark in MARKS.items()}


def library(folder: Path, options: dict[str, Any]) -> Any:
    """The processor of `transformers` in `folder`, with the changes of `data.processor`."""
    with hub.transformers("model.path", str(folder)) as transformers:
        made = transformers.AutoProcessor.from_pretrained(
            folder, trust_remote_code=False, **options
        )
    if not isinstance(made, transformers.ProcessorMixin):
        raise InputError(f"model.path={folder} has no processor for images or audio")
    parts = [made, *(getattr(made, name) for name in made.get_attributes())]
    known = {key for part in parts for key in vars(part) if not key.startswith("_")}
    for part in parts:
        known.update(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
    if unknown := options.keys() - known:  # The library passes over them.
        hint = suggest(min(unknown), known, "data.processor.")
        raise InputError(f"unknown key data.processor.{min(unknown)}; {hint}")
    return made


class Processor(HFTokenizer):
    """A model's tokenizer, which writes chats as its processor does and also takes media."""

    def __init__(self, name: str, revision: str | None, options: dict[str, Any]) -> None:
        super().__init__(name, revision)
        self.options = options
        self.whole = library(hub.folder("model.path", name, revision, hub.DESCRIPTIONS), options)
        self.whole.tokenizer.padding_side = self.whole.tokenizer.truncation_side = "right"
        self.library.chat_template = self.whole.chat_template or self.library.chat_template
        self.has_chat_template = bool(self.library.chat_template)
        extractors = (getattr(self.whole, name, None) for name in _EXTRACTORS)
        self.extractor: Any = next(filter(None, extractors), None)
        self.rate: int = getattr(self.extractor, "sampling_rate", 0)
        # The samples that the model hears at once, if it pads and cuts each clip to those.
        self.window: int = getattr(self.extractor, "n_samples", 0)
        tokens = {kind: getattr(self.whole, f"{kind}_token", None) for kind in MARKS}
        # For each kind that the model takes in a chat, the text that stands for one item.
        self.placeholders = {kind: str(token) for kind, token in tokens.items() if token}
        self._tokens_of = functools.cache(self._count_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        """A restart loads it anew, as not all of it can be pickled."""
        return Processor, (self.name, self.revision, self.options)

    def identity(self) -> str:
        """A cache key that also covers the processor's settings."""
        return json.dumps([super().identity(), self.whole.to_dict(), self.options], default=str)

    def chat(self, messages: list[dict[str, Any]], answer_next: bool, options: Any) -> str:
        """Renders messages whose contents have `MARKS`, as lists of typed parts."""
        typed = [message | {"content": _parts(message["content"])} for message in messages]
        text = super().chat(typed, answer_next, options)
        for kind, placeholder in self.placeholders.items():
            given = sum(message["content"].count(MARKS[kind]) for message in messages)
            if (found := text.count(placeholder)) != given:
                raise BrokenRecord(f"it has {given} {kind}(s), and its text {found} {placeholder}")
        return text

    def has_special_tokens(self, text: str) -> bool:
        """Whether `text` has been written for this model already."""
        tokens = (one.content for one in self.library.added_tokens_decoder.values() if one.special)
        return any(token in text for token in (*self.placeholders.values(), *tokens))

    def __call__(self, texts: list[str], media: list[dict[str, Any]], limit: int = 0) -> Any:
        """The model's inputs for these texts, each with its decoded media by their kind."""
        options: dict[str, Any] = {}
        if any(images := [one.get(IMAGE, []) for one in media]):
            options["images"] = images
        if clips := [clip for one in media for clip in one.get(AUDIO, [])]:
            options |= {"audio": clips, "sampling_rate": self.rate}
        if are_opened := any(map(self.is_opened, texts)):
            texts = [text if self.is_opened(text) else self._opening_text + text for text in texts]
        # Given by itself, `padding` would also reach the feature extractor.
        for_text: dict[str, Any] = {"padding": True, "add_special_tokens": not are_opened}
        if limit:
            for_text |= {"truncation": True, "max_length": limit}
        try:
            return dict(
                self.whole(text=texts, text_kwargs=for_text, return_tensors="pt", **options)
            )
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise BrokenRecord(f"the model's processor refuses it: {brief(error)}") from None

    def tokens_of(self, kind: str, size: tuple[int, ...]) -> int:
        """About how many tokens an item of this size adds to its placeholder.

        Sizes are rounded to four bits, so that a few trials do for any number of items.
        """
        steps = (1 << max(0, side.bit_length() - 4) for side in size)
        rounded = (round(side / step) * step for side, step in zip(size, steps, strict=True))
        return self._tokens_of(kind, tuple(rounded))

    def _count_tokens(self, kind: str, size: tuple[int, ...]) -> int:
        text = self.placeholders[kind]
        inputs = self([text], [{kind: [items.blank(kind, size)]}])
        return inputs["input_ids"].shape[1] - len(self.opening) - len(self.encode(text))


def _parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"([{''.join(_KINDS)}])", content))) or [""]
    return [
        {"type": _KINDS[piece]} if piece in _KINDS else {"type": "text", "text": piece}
        for piece in pieces
    ]
