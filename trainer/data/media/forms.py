"""The forms in which records bring media, and the text with placeholders that each becomes."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from trainer.config.schema.data import RecordsConfig
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.media.items import AUDIO, IMAGE
from trainer.data.media.processor import MARKS, Processor
from trainer.data.text import forms
from trainer.data.text.fields import Record, field, is_empty, segments, typed
from trainer.data.text.forms import DocumentBuilder, Form
from trainer.data.text.tokenizers import MarkedTexts

_FIELDS = {IMAGE: ("images", "image"), AUDIO: ("audio", "audios")}
_ALL_FIELDS = {name for names in _FIELDS.values() for name in names}
# The types of a message's parts in transformers and in OpenAI's formats.
_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
}
# What the usual sets of speech and of captions call their text.
_TRANSCRIPTS = ("text", "sentence", "transcription", "transcript", "caption")


def media_in(record: Record) -> dict[str, list[Any]]:
    """The record's media by their kind: those of its fields, or else those in its messages."""
    found = {}
    for kind, names in _FIELDS.items():
        values = (typed(record, name) for name in names)
        value: Any = next((value for value in values if not is_empty(value)), [])
        inline = [_content(part) for part in _parts(record) if _kind(part) == kind]
        if given := (value if isinstance(value, list) else [value]) or inline:
            found[kind] = given
    return found


def transcript(record: Record, config: RecordsConfig, report: SkipReport) -> str:
    """The text that goes with a record's media, where that is all that it has."""
    if not (name := _transcript_field(record, config)):
        raise BrokenRecord(
            f"it has the fields {', '.join(list(record)[:20])} (data.text names that of the text)"
        )
    for other in sorted(record.keys() - {name} - _ALL_FIELDS):
        report.ignore(f"the field {other}")
    text = field(record, name, str)
    segments(text, True)  # Refuses what is not valid text.
    return text


class ChatBuilder:
    """Writes one table's records as chats, with a placeholder for each image and clip."""

    def __init__(self, config: RecordsConfig, processor: Processor, report: SkipReport) -> None:
        self.config = config
        self.processor = processor
        self.report = report
        self._forms = [one for one in forms.candidates(config) if one.kind in ("chat", "pairs")]
        self._builder = functools.cache(
            lambda *names: DocumentBuilder(Form("chat", [*names]), processor, report)
        )

    def __call__(self, record: Record, media: dict[str, list[Any]]) -> MarkedTexts:
        if kinds := media.keys() - self.processor.placeholders.keys():
            raise BrokenRecord(f"it has an {min(kinds)}, which the model's processor does not take")
        form = next((form for form in self._forms if form.fits(record)), None)
        rest = type(record)({key: record[key] for key in record.keys() - _ALL_FIELDS})
        if form and form.kind == "chat" and not form.is_alpaca:
            lists = {name: field(rest, name, list) for name in form.fields}
        else:
            if form:
                prompt, answer = forms.prompt_and_response(form, record)
                rest = {key: rest[key] for key in rest.keys() - {*form.fields, "input"}}
            else:
                prompt, answer = "", transcript(record, self.config, self.report)
                rest = {}
            if self.processor.has_special_tokens(prompt):
                return self._checked(self._as_written(prompt, answer, rest, media))
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            lists = {"messages": turns}
        lists = {name: list(map(_editable, turns)) for name, turns in lists.items()}
        for kind, given in media.items():
            _mark([turn for turns in lists.values() for turn in turns], kind, given)
        rest.update(lists)
        return self._checked(list(self._builder(*lists)(rest)))

    def _as_written(
        self, prompt: str, answer: str, rest: Record, media: dict[str, list[Any]]
    ) -> MarkedTexts:
        """As in TRL, a prompt that has its placeholders already gets no template."""
        for kind, placeholder in self.processor.placeholders.items():
            _require_places(kind, len(media.get(kind, ())), prompt.count(placeholder))
        for name in sorted(rest):
            self.report.ignore(f"the field {name}")
        if not self.processor.is_closed(answer):
            answer += self.processor.decode(list(self.processor.closing))
        return [*segments(prompt, False), *segments(answer, True)]

    def _checked(self, texts: list[Any]) -> MarkedTexts:
        answers = "".join(text for text, learn in texts if learn)
        if any(placeholder in answers for placeholder in self.processor.placeholders.values()):
            raise BrokenRecord("an answer has an image or audio, and only text can be learnt")
        return texts


def _transcript_field(record: Record, config: RecordsConfig) -> str | None:
    names = _TRANSCRIPTS if config.text == "text" else [config.text]
    return next((name for name in names if record.get(name) is not None), None)


def _parts(record: Record) -> Iterator[Any]:
    """The parts of all messages, in whichever fields those are."""
    for turns in record.values():
        for turn in turns if isinstance(turns, list) else ():
            content = turn.get("content") if isinstance(turn, dict) else None
            yield from content if isinstance(content, list) else ()


def _kind(part: Any) -> str | None:
    return _PARTS.get(str(part.get("type"))) if isinstance(part, dict) else None


def _content(part: Record) -> Any:
    """The path or the bytes that a part of a message has."""
    keys = (*_PARTS, "url", "path", "base64")
    key = next((key for key in keys if part.get(key) is not None), None)
    match key, part.get(key or ""):
        case ("base64", encoded) | (_, {"data": encoded}):
            return {"bytes": encoded}
    return part[key] if key else None


def _editable(turn: Any) -> Record:
    """A copy of a message, whose content is a list of parts."""
    if not isinstance(turn, dict):
        raise BrokenRecord("a message has no role")
    turn = dict(turn)
    content = turn.pop("content" if turn.get("content") is not None else "value", None)
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    return turn | {"content": list(content) if isinstance(content, list) else content}


def _mark(turns: list[Record], kind: str, given: list[Any]) -> None:
    """Puts a mark for each item into the messages.

    It goes where a typed part is, else where LLaVA's tag is, else before the first question.
    """
    contents = [turn["content"] for turn in turns if isinstance(turn["content"], list)]
    slots = [(parts, n, part) for parts in contents for n, part in enumerate(parts)]
    places = 0
    for parts, number, part in slots:
        if _kind(part) == kind:
            if part.get("index") not in (None, places):
                raise BrokenRecord(f"its messages name the {kind}s out of their order")
            parts[number] = {"type": "text", "text": MARKS[kind]}
            places += 1
    for parts, number, part in () if places else slots:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            # The template decides what separates an image from the text.
            text, count = re.subn(f"\n?<{kind}>\n?", MARKS[kind], part["text"])
            parts[number] = part | {"text": text}
            places += count
    for turn in () if places else turns:
        role = str(turn.get("role") or turn.get("from")).lower()
        if not places and role in ("user", "human") and isinstance(turn["content"], list):
            turn["content"].insert(0, {"type": "text", "text": MARKS[kind] * len(given)})
            places = len(given)
    _require_places(kind, sum(value is not None for value in given), places)


def _require_places(kind: str, given: int, places: int) -> None:
    if given != places:
        raise BrokenRecord(f"it has {given} {kind}(s), and {places} place(s) for one in its text")
